"""Ray's cluster launcher: machines up, the head's address, machines down."""

import copy
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import platformdirs
from ray.autoscaler import sdk, tags
from ray.autoscaler._private.providers import _get_node_provider

from orchestrator.errors import UserError
from orchestrator.files import remove, write_durably
from orchestrator.launch.cluster_file import ClusterFile
from orchestrator.launch.connection import Connection, ssh_command
from orchestrator.launch.package import Package
from orchestrator.launch.provisioning import launcher_config
from orchestrator.launch.remote_paths import VENV

CLOUD_MODULES = {"aws": "boto3", "gcp": "googleapiclient"}
KEY_ON_HEAD = "ray_bootstrap_key.pem"
LOG_LINES_SHOWN = 20


def missing_tools(cluster: ClusterFile) -> list[str]:
    """What to install on this machine first."""
    missing = [tool for tool in ("ssh", "rsync") if not shutil.which(tool)]
    kind = cluster.provider["type"]
    if kind in CLOUD_MODULES and not importlib.util.find_spec(CLOUD_MODULES[kind]):
        missing.append(f"the package's '{kind}' extra (pip install '.[{kind}]')")
    return missing


class Launcher:
    def __init__(self, cluster: ClusterFile, package: Package) -> None:
        self.cluster, self.package = cluster, package
        self.folder = platformdirs.user_state_path("orchestrate") / "clusters" / cluster.name
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.log = self.folder / "launcher.log"

    def head(self) -> Connection | None:
        """None if no head is rented. The user's own is not looked up, since Ray forgets it at a reboot."""
        provider = self.cluster.provider
        if self.cluster.is_own:
            return Connection(
                provider.get("external_head_ip") or provider["head_ip"], self.cluster.config["auth"]
            )
        try:
            with self.log.open("a") as log, redirect_stdout(log):
                return self._rented_head()
        except Exception as error:  # Each cloud's client has errors of its own.
            raise UserError(
                f"Cannot ask {provider['type']} for the cluster's machines: {error}\n"
                f"Check your credentials and {self.cluster.file}. Ray's output is in {self.log}."
            ) from None

    def _rented_head(self) -> Connection | None:
        config = sdk.bootstrap_config(copy.deepcopy(self.cluster.config), no_config_cache=True)
        # The SDK's own look-up passes over a head whose last set-up failed, though it may hold results.
        cloud = _get_node_provider(config["provider"], config["cluster_name"], use_cache=False)
        heads = cloud.non_terminated_nodes({tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_HEAD})
        address = cloud.internal_ip if config["provider"].get("use_internal_ips") else cloud.external_ip
        return Connection(address(heads[0]), config["auth"]) if heads else None

    def up(self) -> None:
        """Start or restart Ray on every machine, with this package."""
        remove(self.folder / "package")
        self.package.write(self.folder / "package")
        self._ray("up", "--no-config-cache")

    def down(self, head: Connection | None) -> list[str]:
        """Returns those of the user's own workers that could not be reached."""
        # The head goes first, or its autoscaler would bring the workers back.
        stop = f"test ! -x {VENV}/bin/ray || {VENV}/bin/ray stop --force"
        unreached = []
        if head:
            head.run(stop, check=False)
        if head and self.cluster.is_own:
            # Ray's launcher leaves these running. They may be reachable from the head only.
            auth = {"ssh_user": head.auth["ssh_user"]}
            auth |= {"ssh_private_key": KEY_ON_HEAD} if "ssh_private_key" in head.auth else {}
            for ip in self.cluster.provider["worker_ips"]:
                if head.run(shlex.join([*ssh_command(auth), ip, stop]), check=False).returncode:
                    unreached.append(ip)
            head.run(f"rm -f {KEY_ON_HEAD}")
        self._ray("down")
        return unreached

    def _ray(self, action: str, *options: str) -> None:
        config = launcher_config(self.cluster, self.package, self.folder / "package")
        file = self.folder / "cluster.yaml"
        # Only Ray's first autoscaler knows that a machine of the user's own is the head.
        autoscaler = {"RAY_UP_enable_autoscaler_v2": "0"} if self.cluster.is_own else {}
        write_durably(file, json.dumps(_with_plain_key(config), ensure_ascii=False, indent=2).encode())
        with self.log.open("w") as log:
            status = subprocess.call(
                [sys.executable, "-m", "ray.scripts.scripts", action, "--yes", *options, file],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | autoscaler | {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"},
            )
        if status:
            raise UserError(f"`ray {action}` failed. The end of {self.log}:\n{_ending(self.log)}")


def _with_plain_key(config: dict[str, Any]) -> dict[str, Any]:
    """Ray hands the key's path to rsync in a way that quotes break, so such a key is used through a copy."""
    key = config["auth"].get("ssh_private_key", "")
    if re.search("['\"]", key):
        plain = f"~/.ssh/launch-{config['cluster_name']}.key"
        (file := Path(plain).expanduser()).parent.mkdir(mode=0o700, exist_ok=True)
        file.touch(mode=0o600)
        file.write_bytes(Path(key).read_bytes())
        config["auth"]["ssh_private_key"] = plain
    return config


def _ending(log: Path) -> str:
    """What the failed command printed, without Ray's own traceback or its echo of each command."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", log.read_text(errors="replace"))
    lines = re.split(r".*New status: update-failed", text)[0].splitlines()
    telling = [
        line for line in lines if line.strip() and not re.search(r"VINFO |ClusterState: |^Shared conn", line)
    ]
    return "\n".join(f"  {line}" for line in telling[-LOG_LINES_SHOWN:])
