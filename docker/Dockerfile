# Build from the repository's root:
#   docker build -f docker/Dockerfile -t orchestrate .                           NVIDIA GPUs and CPUs
#   docker build -f docker/Dockerfile -t orchestrate --build-arg TORCH=cpu .     CPUs only, and far smaller
# PyTorch's wheels bring their own CUDA libraries, so one base serves both.
FROM python:3.14-slim-trixie

# KubeRay's probes call wget. Debian drops old versions from its archive, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

ARG PIP_CONSTRAINT=/opt/orchestrate/constraints.txt
COPY constraints.txt /opt/orchestrate/

# A layer of its own, since it is most of the image and seldom changes. PyTorch's own index lacks the pinned
# versions of other packages, so those are left to the next step.
ARG TORCH=cuda
# hadolint ignore=DL3013
RUN case "$TORCH" in \
        cuda) pip install --no-cache-dir torch ;; \
        cpu) pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu torch torchvision ;; \
        *) echo "TORCH is '$TORCH'. Choose cuda or cpu." >&2; exit 1 ;; \
    esac

COPY . /opt/orchestrate/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir /opt/orchestrate 'ray[default]' 'psycopg[binary]'

# A new named volume takes its owner from the folder that it covers. The cache is open to `docker run --user`.
# Ray asks cloud metadata addresses where it runs, unless it finds a ray_bootstrap_config.yaml.
RUN useradd --uid 1000 --user-group --no-create-home orchestrate \
    && install -d -o orchestrate -g orchestrate /home/orchestrate /results /artifacts \
    && install -d -m 1777 /cache \
    && echo '{}' > /home/orchestrate/ray_bootstrap_config.yaml

# With its statistics off Ray still reports that they are off, unless it has no address to report to.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    MLFLOW_DISABLE_TELEMETRY=true \
    HF_HUB_DISABLE_TELEMETRY=1

# LD_LIBRARY_PATH is where some Kubernetes services mount the GPU's driver.
ENV HOME=/home/orchestrate \
    USER=orchestrate \
    XDG_CACHE_HOME=/cache \
    MPLCONFIGDIR=/cache/matplotlib \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1

USER 1000:1000
WORKDIR /results
CMD ["orchestrate", "--help"]
