# AWS: an on-demand head and spot GPU workers, which come and go with demand.
#   orchestrate launch aws.yaml STUDY --down
#
# Copy this file and replace each FILL_IN:
#   region   such as us-east-1. Your account needs a quota there for spot G instances.
#   ImageId  that region's "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)", or another
#            Ubuntu image with an NVIDIA driver. launch installs your version of Python there.
#
# Install the package's aws extra, and sign in as for the aws command. launch makes the cluster's SSH key, and
# Ray an IAM role and a security group that admits only SSH from outside.
# The head is billed until --down.

cluster_name: orchestrate-aws
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: FILL_IN
  # Terminate, since the disk of a stopped machine is still billed.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # It decodes the images and keeps the results, and runs no trial.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image FILL_IN
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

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
