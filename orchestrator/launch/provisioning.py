"""What launch adds to a cluster file: the package, its installation, and Ray's settings."""

import copy
import uuid
from pathlib import Path
from typing import Any

from orchestrator.hashing import key_of
from orchestrator.launch.cluster_file import START_COMMANDS, ClusterFile
from orchestrator.launch.package import REQUIREMENTS, Package
from orchestrator.launch.remote_paths import INSTALLED, PACKAGE, STARTED, VENV

RAY_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray reports even that statistics are off, unless this is no URL. It probes no metadata address,
    # because the launcher leaves ray_bootstrap_config.yaml on the head.
    "RAY_USAGE_STATS_REPORT_URL": "none",
    # A stopped sweep writes its tables. By default it would be killed after 3 s.
    "RAY_JOB_STOP_WAIT_TIME_S": "120",
}
_EXPORTS = " ".join(f"{name}={value}" for name, value in RAY_SETTINGS.items())
IN_ENVIRONMENT = f'export PATH=~/{VENV}/bin:"$PATH" {_EXPORTS}; '
_PYTHON_IS_RECENT = (
    "import sys; sys.exit(sys.version_info < (3, 11) and "
    f'"Python 3.11 or newer is needed. Make ~/{VENV} with one, under setup_commands.")'
)


def stamp(cluster: ClusterFile, package: Package) -> str:
    """Differs whenever a running cluster would have to be set up again."""
    return key_of({key: value for key, value in cluster.config.items() if key != "auth"}, package.key)


def launcher_config(cluster: ClusterFile, package: Package, package_folder: Path) -> dict[str, Any]:
    config = copy.deepcopy(cluster.config)
    config["auth_mode"] = "token"
    config["file_mounts"][f"~/{PACKAGE}"] = str(package_folder)
    config["setup_commands"] = [*config.get("setup_commands", []), *_installation(package)]
    for key in ("head_setup_commands", "worker_setup_commands", *START_COMMANDS):
        config[key] = [IN_ENVIRONMENT + command for command in config.get(key, [])]
    if cluster.is_own:  # Ray gives this to the workers' commands only.
        head = f"export RAY_HEAD_IP={cluster.provider['head_ip']}; "
        config["head_start_ray_commands"] = [head + command for command in config["head_start_ray_commands"]]
    config["head_start_ray_commands"].append(f"echo {stamp(cluster, package)} > ~/{STARTED}")
    return config


def _installation(package: Package) -> list[str]:
    python, wheel = f"~/{VENV}/bin/python", f"~/{PACKAGE}/{package.wheel_name}"
    install = f"{python} -m pip install --disable-pip-version-check --progress-bar off"
    steps = [
        f"rm -f ~/{INSTALLED}",
        f"{{ {python} -m pip --version || {{ python3 -c '{_PYTHON_IS_RECENT}' && python3 -m venv ~/{VENV}; }}; }}",
        f"{install} --requirement ~/{PACKAGE}/{REQUIREMENTS} {wheel}",
        # An edited package keeps its version number.
        f"{install} --force-reinstall --no-deps {wheel}",
        f"echo {package.key} > ~/{INSTALLED}",
    ]
    return [
        # Ray skips a set-up that it remembers, even if the machine was wiped or its Ray stopped since.
        f"true {uuid.uuid4().hex}",
        f"{{ test -x {python} && grep -qsx {package.key} ~/{INSTALLED}; }} || {{ {' && '.join(steps)}; }}",
    ]
