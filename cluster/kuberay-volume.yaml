# Where kuberay.yaml keeps its results. In a file of its own, so that deleting the job leaves them. Fill in the size.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orchestrate-results
spec:
  accessModes: [ReadWriteOnce]  # Only the head mounts it.
  resources:
    requests:
      storage: 100Gi
