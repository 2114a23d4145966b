#!/usr/bin/env bash
# Installs the wheel beside this script into ~/.orchestrate/venv. Runs on each of a cluster's machines.
# Usage: install.sh PYTHON_VERSION WHEEL KEY, where KEY identifies the wheel and its requirements.
set -euo pipefail
python=$1 wheel=package/$2 key=$3
cd ~/.orchestrate
if [[ -x venv/bin/python ]] && grep -qsx "$key" installed; then exit; fi
rm -f installed

if ! uv=$(command -v uv); then
    uv=uv/bin/uv
    [[ -x $uv ]] || { python3 -m venv --clear uv && uv/bin/pip install --quiet uv; }
fi

# Ray wants the same release of Python on all nodes. An environment that the user made may have another patch release.
found=$(venv/bin/python -c 'import platform; print(platform.python_version())' 2> /dev/null || true)
if [[ -e venv/made-by-launch && $found != "$python" ]]; then
    rm -rf venv
elif [[ -e venv && ${found%.*} != "${python%.*}" ]]; then
    mv --no-target-directory --backup=numbered venv venv-old
fi
if [[ ! -e venv ]]; then
    "$uv" venv --no-project --python "$python" venv
    touch venv/made-by-launch
fi

# The index's PyTorch needs a recent driver, so uv picks the build that suits this machine's.
if command -v nvidia-smi > /dev/null; then export UV_TORCH_BACKEND=${UV_TORCH_BACKEND:-auto}; fi
# An edited package keeps its version number.
"$uv" pip install --python venv/bin/python --no-progress --compile-bytecode --reinstall-package orchestrate \
    --requirement package/requirements.txt "$wheel"
echo "$key" > installed
