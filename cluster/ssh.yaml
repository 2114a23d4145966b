# Your own machines, over SSH:  orchestrate launch ssh.yaml STUDY
#
# Copy this file and replace each FILL_IN:
#   head_ip          the machine that runs the sweep and trains too, by its address on the workers' network.
#   worker_ips       the others, as the head reaches them; [] for none.
#   ssh_user         an account on all of them.
#   ssh_private_key  your key that logs in to all of them without a prompt. It stays on this machine.
#
# Each machine needs Linux, rsync, a package index, and either uv or any python3 with venv. launch installs your
# version of Python there. The head must allow SSH tunnels, as it does by default.
# Starting and stopping the cluster ends any other Ray processes of that account.

cluster_name: orchestrate-ssh

provider:
  type: local
  head_ip: FILL_IN
  worker_ips: [FILL_IN, FILL_IN]
  # external_head_ip: the head's address from here, if that is not head_ip

auth:
  ssh_user: FILL_IN
  ssh_private_key: FILL_IN

# These run before launch installs into ~/.orchestrate/venv, which it otherwise makes with uv.
# For example:  - test -d ~/.orchestrate/venv || python3.14 -m venv ~/.orchestrate/venv
setup_commands: []

# Add --num-cpus=0 --num-gpus=0 to keep trials off the head.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --node-ip-address="$RAY_HEAD_IP"

# A worker goes by the address at which the head reached it. Ray would take that of its route to the internet.
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --address="$RAY_HEAD_IP:6379" --node-ip-address="$(echo "$SSH_CONNECTION" | cut -d' ' -f3)"
