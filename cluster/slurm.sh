#!/usr/bin/env bash
# A study on a Slurm allocation, with a Ray cluster that lives as long as the job.
#
# Fill in the #SBATCH lines, and add your site's --partition and --account. Activate the Python environment that
# holds orchestrate, on a disk that every node sees. Then pass the arguments of `orchestrate sweep`:
#
#   sbatch cluster/slurm.sh study.yaml --out runs/study
#
# The sweep stops cleanly before the time runs out, and the same command goes on from there.
#
#SBATCH --job-name=orchestrate
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=08:00:00
#
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:TERM@60
#SBATCH --no-kill
set -euo pipefail

fail() {
    echo "Error: $1" >&2
    exit 2
}
[[ -n ${SLURM_JOB_ID:-} && $# -gt 0 ]] || fail "Submit this file as: sbatch cluster/slurm.sh STUDY [OPTIONS]"
command -v orchestrate > /dev/null || fail "orchestrate is not on the PATH. Activate its environment before sbatch."

# A folder, ports and a token of its own keep this job apart from others on the same nodes.
RAY_TMPDIR=$(mktemp -d /tmp/ray.XXXXXX)
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_TMPDIR RAY_AUTH_TOKEN RAY_AUTH_MODE=token
unset RAY_ADDRESS
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
node=(--block --num-cpus "${SLURM_CPUS_PER_TASK:-1}" --object-store-memory 2000000000
    --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0)
# Ray would count the whole node's memory.
((${SLURM_MEM_PER_NODE:-0} == 0)) || node+=(--memory $((SLURM_MEM_PER_NODE * 1024 * 1024)))

# `ray stop` would also end your other jobs on the node.
# shellcheck disable=SC2317,SC2329  # The trap calls it.
clean_up() {
    jobs -p | xargs -r kill 2> /dev/null || true
    wait
    rm -rf "$RAY_TMPDIR"
}
trap clean_up EXIT

# With its statistics off Ray still reports that they are off, unless it has no address to report to. It also asks
# cloud metadata addresses where it runs, unless its home folder holds a ray_bootstrap_config.yaml.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
echo '{}' > "$RAY_TMPDIR/ray_bootstrap_config.yaml"
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
ports=(--port "$port")
# Where gRPC is installed Ray also starts a client server, on a port that would be the same for every job.
if python -c 'import grpc' 2> /dev/null; then ports+=(--ray-client-server-port $((port + 1))); fi
HOME=$RAY_TMPDIR ray start --head --include-dashboard false "${ports[@]}" "${node[@]}" &
head=$!
until [[ -s $RAY_TMPDIR/ray/ray_current_cluster ]]; do
    kill -0 "$head" 2> /dev/null || fail "Ray's head did not start. Its own message is above."
    sleep 1
done
address=$(< "$RAY_TMPDIR/ray/ray_current_cluster")

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --export=ALL \
        --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --no-kill --kill-on-bad-exit=0 --wait=0 \
        ray start --address "$address" "${node[@]}" &
fi

# In the background, because bash holds a signal back until a foreground command has ended.
orchestrate sweep "$@" --address "$address" &
sweep=$!
trap 'trap "" TERM; kill "$sweep"; wait "$sweep"; exit' TERM
wait "$sweep"
