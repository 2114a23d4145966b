# Google Cloud: an on-demand head and spot GPU workers, which come and go with demand.
#   orchestrate launch gcp.yaml STUDY --down
#
# Copy this file and replace each FILL_IN:
#   project_id         a project with the Compute Engine, IAM and Cloud Resource Manager APIs enabled.
#   region             such as us-central1. The project needs a quota there for spot L4 GPUs.
#   availability_zone  a zone of that region with G2 machines, such as us-central1-a.
#   sourceImage        an Ubuntu 24.04 image with an NVIDIA driver that suits your version of PyTorch, as
#                      projects/PROJECT/global/images/family/FAMILY. This lists Google's:
#                      gcloud compute images list --project deeplearning-platform-release
#
# Install the package's gcp extra, and run: gcloud auth application-default login
# launch makes the cluster's SSH key, so OS Login must be off, and Ray makes a service account. The network must
# admit SSH from here, and all traffic between the machines, as a project's default network does.
# The head is billed until --down.

cluster_name: orchestrate-gcp
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: FILL_IN
  region: FILL_IN
  availability_zone: FILL_IN
  # Delete, since the disk of a stopped machine is still billed.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # It decodes the images and keeps the results, and runs no trial.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: FILL_IN
  gpu:
    min_workers: 0
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8 # It comes with one L4.
      disks: *disks
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false

# A new machine's own updates hold apt's locks for a while.
setup_commands:
  - for try in $(seq 30); do sudo apt-get update && sudo apt-get install -y python3-venv && exit; sleep 10; done; exit 1

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address="$RAY_HEAD_IP:6379"
