"""Setting up a cluster's machines: this copy of the package as a wheel, and the commands that install and start it."""

import copy
import platform
import shutil
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError
from orchestrator.hashing import file_digest, key_of
from orchestrator.launch.cluster_file import START_COMMANDS, ClusterFile
from orchestrator.launch.remote_paths import KNOWN_HOSTS, PACKAGE, STARTED, VENV
from orchestrator.study.reader import bundled

NAME = "orchestrate"
PYTHON = platform.python_version()
# These decide a study's numbers, or the formats that come back.
PINNED = ("ray[default]", "torch", "torchvision", "timm", "optuna", "mlflow")
CLOUD_CLIENTS = {"local": [], "aws": ["boto3"], "gcp": ["google-api-python-client", "cryptography"]}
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
# Ray calls ssh with host key checks off. This goes before it on the PATH, and ssh takes an option's first value.
CHECKING_SSH = """#!/usr/bin/env bash
exec "$(type -ap ssh | grep -vxF "$0" | head -n 1)" -o BatchMode=yes \\
    -o StrictHostKeyChecking=accept-new -o "UserKnownHostsFile=$ORCHESTRATE_KNOWN_HOSTS" "$@"
"""


@dataclass(frozen=True)
class Package:
    """The files that are running. No index has them, and an installed wheel leaves no project to build from."""

    distribution: metadata.Distribution
    files: dict[str, Path]
    requirements: list[str]

    @property
    def key(self) -> str:
        return key_of(
            {name: file_digest(file) for name, file in self.files.items()}, self.requirements, PYTHON
        )

    def write(self, folder: Path) -> None:
        """Write what each machine is sent: the wheel, its requirements, and two scripts."""
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/ssh").write_text(CHECKING_SSH)
        (folder / "bin/ssh").chmod(0o755)
        shutil.copyfile(Path(__file__).with_name("install.sh"), folder / "install.sh")
        # pip is for the user's own set-up commands.
        (folder / "requirements.txt").write_text("\n".join(["pip", *self.requirements]))
        with tempfile.TemporaryDirectory() as unpacked:
            info = f"{NAME}-{self.distribution.version}.dist-info"
            own = ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE")
            members = {f"{info}/{name}": str(self.distribution.locate_file(f"{info}/{name}")) for name in own}
            for name, file in (members | self.files).items():
                Path(unpacked, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, Path(unpacked, name))
            pack = [sys.executable, "-P", "-m", "wheel", "pack", unpacked, "--dest-dir", str(folder)]
            subprocess.run(pack, check=True, stdout=subprocess.DEVNULL)


def this_package(provider: str) -> Package:
    try:
        distribution = metadata.distribution(NAME)
    except metadata.PackageNotFoundError:
        raise UserError("orchestrate is not installed in this environment. Install it first.") from None
    root = Path(__file__).parents[1]
    files = {file.relative_to(root.parent).as_posix(): file for file in root.rglob("*") if file.is_file()}
    files = {name: file for name, file in files.items() if "/." not in name and "/__pycache__/" not in name}
    files |= {f"{root.name}/searchspaces/{file.name}": file for file in bundled().values()}
    # A local label, as in torch's 2.16.0+cpu, names a build for this machine.
    pins = [f"{name}=={metadata.version(name.partition('[')[0]).partition('+')[0]}" for name in PINNED]
    return Package(distribution, files, pins + CLOUD_CLIENTS[provider])


def setup_key(cluster: ClusterFile, package: Package) -> str:
    """A key that differs whenever a running cluster would have to be set up again."""
    return key_of({key: value for key, value in cluster.config.items() if key != "auth"}, package.key)


def launcher_config(cluster: ClusterFile, package: Package, package_folder: Path) -> dict[str, Any]:
    """The cluster file's content, with the package, its installation and Ray's settings added."""
    config = copy.deepcopy(cluster.config)
    config["auth_mode"] = "token"
    config["file_mounts"][f"~/{PACKAGE}"] = str(package_folder)
    wheel = f"{NAME}-{package.distribution.version}-py3-none-any.whl"
    # Ray skips a set-up that it remembers, even if the machine was wiped since. The random word prevents that.
    install = f"true {uuid.uuid4().hex}; bash ~/{PACKAGE}/install.sh {PYTHON} {wheel} {package.key}"
    config["setup_commands"] = [*config.get("setup_commands", []), install]
    for key in ("head_setup_commands", "worker_setup_commands", *START_COMMANDS):
        config[key] = [IN_ENVIRONMENT + command for command in config.get(key, [])]
    if cluster.is_own:
        # Ray gives RAY_HEAD_IP to the workers' commands only. Rented workers reuse addresses, so their keys change.
        head = f"export RAY_HEAD_IP={cluster.provider['head_ip']} ORCHESTRATE_KNOWN_HOSTS=~/{KNOWN_HOSTS} "
        head += f'PATH=~/{PACKAGE}/bin:"$PATH"; '
        config["head_start_ray_commands"] = [head + command for command in config["head_start_ray_commands"]]
    config["head_start_ray_commands"].append(f"echo {setup_key(cluster, package)} > ~/{STARTED}")
    return config
