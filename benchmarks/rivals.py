"""The rivals' own environments, and the namespaces that keep their Ray on loopback.

python benchmarks/rivals.py ludwig autogluon [--python python3.12]    makes the environments ahead of a run
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
from huggingface_hub.constants import HF_HUB_CACHE

PYTHON = "python3.12"
REQUIREMENTS = {
    "ludwig": ("ludwig[hyperopt,distributed]==0.17.10", "ray==2.61.*", "timm"),
    "autogluon": ("autogluon.multimodal==1.6.3",),
}


def interpreter(rival: str) -> Path:
    return platformdirs.user_cache_path("orchestrate-benchmarks") / rival / "bin" / "python"


def install(rival: str, python: str) -> None:
    """Make the rival's environment from `python`, unless it is there."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        sys.exit(f"{rival} runs in a network namespace, which needs Linux with `unshare` and `ip` on PATH.")
    own, wanted = interpreter(rival), " ".join(REQUIREMENTS[rival])
    folder = own.parents[1]
    installed = folder / "installed"
    if installed.exists() and installed.read_text() == wanted:
        return
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        sys.exit(f"{rival} needs Python 3.12, and '{python}' does not run. Name one with --python.")
    print(f"Installing {wanted} in {folder} ...", flush=True)
    subprocess.run([python, "-m", "venv", folder], check=True)
    # With uv the two environments share their copies of large packages.
    subprocess.run([own, "-m", "pip", "install", "--quiet", "uv"], check=True)
    subprocess.run([own, "-m", "uv", "pip", "install", "--quiet", *REQUIREMENTS[rival]], check=True)
    installed.write_text(wanted)


def confined(rival: str, home: str) -> list[str]:
    """The words that start the rival's Python with loopback as its only network, and `home` as its home.

    It finds orchestrate's way of starting Ray and the downloaded weights. No process of its own outlives it.
    """
    namespaces = ("--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child")
    variables = {
        "HOME": home,
        "TMPDIR": home,
        "PYTHONPATH": Path(__file__).resolve().parents[1],
        "HF_HUB_CACHE": HF_HUB_CACHE,
        "HF_HUB_OFFLINE": 1,
        "GOMP_SPINCOUNT": 300_000,  # OpenMP's own default, which importing orchestrator would turn off.
    }
    return [
        *("unshare", *namespaces, "sh", "-c", 'ip link set lo up && "$@"', "sh"),
        *("env", *(f"{name}={value}" for name, value in variables.items()), str(interpreter(rival))),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rivals", nargs="+", choices=REQUIREMENTS)
    parser.add_argument("--python", default=PYTHON)
    args = parser.parse_args()
    for rival in args.rivals:
        install(rival, args.python)


if __name__ == "__main__":
    main()
