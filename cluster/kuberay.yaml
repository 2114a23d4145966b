# A study on Kubernetes, with GPU workers that scale up from none. Needs the KubeRay operator, 1.6 or newer.
#
# Fill in:
#   1. the image, built from docker/Dockerfile and pushed to your registry (once, at `&image`);
#   2. the study, in the ConfigMap. Your own images go on the volume, as in `data: /results/images`;
#   3. maxReplicas, and what a worker asks for.
#
#   kubectl apply -f cluster/kuberay-volume.yaml -f cluster/kuberay.yaml
#   kubectl logs --follow job/orchestrate
#
# Workers leave after five idle minutes, and the cluster goes when the job ends. The results stay in study/ on the
# volume. A pod of your own copies them out, and your images in beforehand:
#
#   kubectl run files --image busybox --overrides '{"spec": {
#     "securityContext": {"runAsUser": 1000, "fsGroup": 1000},
#     "containers": [{"name": "files", "image": "busybox", "command": ["sleep", "86400"],
#                     "volumeMounts": [{"name": "results", "mountPath": "/results"}]}],
#     "volumes": [{"name": "results", "persistentVolumeClaim": {"claimName": "orchestrate-results"}}]}}'
#   kubectl wait --for condition=Ready pod/files
#   kubectl cp files:/results/study study
#   kubectl delete pod files
apiVersion: v1
kind: ConfigMap
metadata:
  name: orchestrate-study
data:
  study.yaml: |
    name: plantvillage
    data: plantvillage
    train:
      epochs: 10
    compare:
      model: [efficientnet_b0, mobilenetv2_100]
    search:
      lr: {low: 1e-4, high: 1e-2, log: true}
    trials: 8
    repeats: 3
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrate
spec:
  entrypoint: orchestrate sweep /study/study.yaml --address auto --out /results/study
  backoffLimit: 2  # After a lost head, a new cluster goes on from the volume.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # The operator makes a random token and hands it to every pod.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "2000000000"
      template:
        spec:
          restartPolicy: Never
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000  # Makes a new volume writable.
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: head
              image: &image registry.example.com/orchestrate:0.2.0
              securityContext: *unprivileged
              env:
                - name: XDG_CACHE_HOME  # Downloads and decoded pixels outlive the cluster.
                  value: /results/cache
                - name: RAY_JOB_STOP_WAIT_TIME_S  # Ray's own 3 s would cut a clean stop short.
                  value: "30"
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: results, mountPath: /results}
                - {name: study, mountPath: /study, readOnly: true}
          volumes:
            - name: results
              persistentVolumeClaim:
                claimName: orchestrate-results
            - name: study
              configMap:
                name: orchestrate-study
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          object-store-memory: "2000000000"
        template:
          spec:
            restartPolicy: Never
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                securityContext: *unprivileged
                resources:
                  requests: {cpu: "6", memory: 24Gi, ephemeral-storage: 50Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: cache
                emptyDir: {}
