#!/usr/bin/env bash
# Installs what the tests of docker/, cluster/kuberay.yaml and cluster/slurm.sh need, on Debian or Ubuntu.
# Run it after `make install`. Set KUBERAY_CRD to a copy of KubeRay's ray.io_rayjobs.yaml to have that one used.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/.venv/tools
machine=$(uname -m)
mkdir -p "$tools/bin"

missing=()
for program in curl shellcheck strace wget; do
    command -v "$program" > /dev/null || missing+=("$program")
done
compgen -G '/usr/lib/postgresql/*/bin/initdb' > /dev/null || missing+=(postgresql)
if ((${#missing[@]})); then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --no-install-recommends --no-upgrade ca-certificates "${missing[@]}"
fi

.venv/bin/python -m pip install --quiet --constraint constraints.txt 'psycopg[binary]' kubernetes-validate

download() {
    curl --fail --silent --show-error --location --connect-timeout 10 --output "$2.part" "$1" && mv "$2.part" "$2"
}

# Debian 12 has only Compose 1.
if [[ ! -x $tools/bin/docker-compose ]]; then
    if conda=$(command -v micromamba || command -v mamba || command -v conda); then
        rm -rf "$tools/compose"
        "$conda" create --yes --prefix "$tools/compose" --override-channels --channel conda-forge 'docker-compose>=2'
        ln -sf ../compose/bin/docker-compose "$tools/bin/docker-compose"
    else
        download "https://github.com/docker/compose/releases/download/v2.39.2/docker-compose-linux-$machine" \
            "$tools/bin/docker-compose"
        chmod +x "$tools/bin/docker-compose"
    fi
fi

# Its makers publish it nowhere else.
if [[ ! -x $tools/bin/hadolint ]] && ! command -v hadolint > /dev/null; then
    if download "https://github.com/hadolint/hadolint/releases/download/v2.12.0/hadolint-Linux-${machine/aarch64/arm64}" \
        "$tools/bin/hadolint"; then
        chmod +x "$tools/bin/hadolint"
    else
        echo "hadolint could not be downloaded, so its test will be skipped." >&2
    fi
fi

# No package carries KubeRay's schema.
crd=$tools/ray.io_rayjobs.yaml
if [[ -n ${KUBERAY_CRD:-} ]]; then
    cp "$KUBERAY_CRD" "$crd"
elif [[ ! -s $crd ]]; then
    download https://raw.githubusercontent.com/ray-project/kuberay/v1.6.0/ray-operator/config/crd/bases/ray.io_rayjobs.yaml \
        "$crd" || echo "KubeRay's schema could not be downloaded, so its test will be skipped." >&2
fi
