"""Starting and stopping a cluster's machines with Ray's launcher, under an SSH key that is the cluster's own."""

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
from orchestrator.hashing import key_of
from orchestrator.launch.cluster_file import ClusterFile
from orchestrator.launch.provisioning import Package, launcher_config
from orchestrator.launch.remote_paths import KNOWN_HOSTS, VENV
from orchestrator.launch.ssh import Connection, Unreachable, known_hosts_option

CLOUD_MODULES = {"aws": "boto3", "gcp": "googleapiclient"}
KEY_ON_HEAD = "ray_bootstrap_key.pem"
AUTHORIZED_KEYS = ".ssh/authorized_keys"
LOG_LINES_SHOWN = 20


def missing_tools(cluster: ClusterFile) -> list[str]:
    """What to install on this machine first."""
    missing = [tool for tool in ("ssh", "ssh-keygen", "rsync") if not shutil.which(tool)]
    kind = cluster.provider["type"]
    if kind in CLOUD_MODULES and not importlib.util.find_spec(CLOUD_MODULES[kind]):
        missing.append(f"the package's '{kind}' extra (pip install '.[{kind}]')")
    return missing


class Launcher:
    def __init__(self, cluster: ClusterFile, package: Package) -> None:
        self.cluster, self.package = cluster, package
        where = key_of([cluster.provider.get(key) for key in ("type", "region", "project_id")])[:8]
        self.folder = platformdirs.user_state_path("orchestrate") / "clusters" / f"{cluster.name}-{where}"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.log, self.key = self.folder / "launcher.log", self.folder / "key"
        self.key_comment = f"orchestrate-cluster-{cluster.name}"
        # A cloud hands addresses on, so what the user knows of one says nothing about a rented machine.
        self.known_hosts = [self.folder / "known_hosts", *[Path.home() / ".ssh/known_hosts"] * cluster.is_own]

    def head(self) -> Connection | None:
        """The head, or None if none is rented. The user's own is not looked up, since Ray forgets it at a reboot."""
        provider = self.cluster.provider
        if self.cluster.is_own:
            address = provider.get("external_head_ip") or provider["head_ip"]
            return Connection(address, self.cluster.config["auth"], self.known_hosts)
        try:
            with self.log.open("a") as log, redirect_stdout(log):
                return self._rented_head()
        except Exception as error:  # Each cloud's client has errors of its own.
            raise UserError(
                f"Cannot ask {provider['type']} for the cluster's machines: {error}\n"
                f"Check your credentials and {self.cluster.file}. Ray's output is in {self.log}."
            ) from None

    def _rented_head(self) -> Connection | None:
        config = sdk.bootstrap_config(self.with_own_key(self.cluster.config), no_config_cache=True)
        # The SDK's own look-up passes over a head whose last set-up failed, though it may hold results.
        cloud = _get_node_provider(config["provider"], config["cluster_name"], use_cache=False)
        heads = cloud.non_terminated_nodes({tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_HEAD})
        address = cloud.internal_ip if config["provider"].get("use_internal_ips") else cloud.external_ip
        return Connection(address(heads[0]), config["auth"], self.known_hosts) if heads else None

    def with_own_key(self, config: dict[str, Any]) -> dict[str, Any]:
        """A copy of the config that logs in with the cluster's key, since Ray copies that key to the head."""
        config, public_key = copy.deepcopy(config), self._public_key()
        config["auth"]["ssh_private_key"] = str(self.key)
        for node_type in config.get("available_node_types", {}).values():
            machine = node_type["node_config"]
            if self.cluster.provider["type"] == "aws":
                machine["UserData"] = f"#cloud-config\nssh_authorized_keys: {json.dumps([public_key])}\n"
            else:
                items = {item["key"]: item["value"] for item in machine.get("metadata", {}).get("items", [])}
                items["ssh-keys"] = (
                    f"{config['auth']['ssh_user']}:{public_key}\n{items.get('ssh-keys', '')}".strip()
                )
                machine["metadata"] = {
                    "items": [{"key": key, "value": value} for key, value in items.items()]
                }
        return config

    def authorize(self, head: Connection) -> list[Unreachable]:
        """Let the cluster's key into the user's own machines. Returns the errors of workers that did not answer."""
        line = shlex.quote(f"restrict,pty {self._public_key()}")
        script = (
            f"umask 077; mkdir -p .ssh .orchestrate; grep -qsxF {line} {AUTHORIZED_KEYS} || "
            f'{{ test -z "$(tail -c 1 {AUTHORIZED_KEYS})" || echo; echo {line}; }} >> {AUTHORIZED_KEYS}'
        )
        head.run(script)
        failures, host_keys = [], ""
        for ip in self.cluster.provider["worker_ips"]:
            try:
                head.onward(ip).run(script)
            except Unreachable as error:
                failures.append(error)
            for file in self.known_hosts:
                host_keys += subprocess.run(
                    ["ssh-keygen", "-F", ip, "-f", file], capture_output=True, text=True
                ).stdout
        head.run(f"printf %s {shlex.quote(host_keys)} > {KNOWN_HOSTS}")
        return failures

    def up(self) -> None:
        """Start or restart Ray on every machine, with this package."""
        if not self.cluster.is_own:  # Ray may rent a new head, at the address of an earlier one.
            remove(self.known_hosts[0])
        self._ray("up", "--no-config-cache")

    def down(self, head: Connection | None) -> list[str]:
        """Stop the cluster and revoke its key. Returns those of the user's own workers that could not be reached."""
        script = f"test ! -x {VENV}/bin/ray || {VENV}/bin/ray stop --force; rm -f {KEY_ON_HEAD}"
        revoke = shlex.quote(f"/ {self.key_comment.replace('.', '[.]')}$/d")
        if self.cluster.is_own:
            script += f"; test ! -e {AUTHORIZED_KEYS} || sed -i --follow-symlinks {revoke} {AUTHORIZED_KEYS}"
        unreached = []
        if head:  # It goes first, or its autoscaler would bring the workers back.
            head.run(script)
        if head and self.cluster.is_own:  # Ray's launcher leaves these running.
            for ip in self.cluster.provider["worker_ips"]:
                try:
                    head.onward(ip).run(script)
                except UserError:
                    unreached.append(ip)
        self._ray("down")
        # Rented machines that are only stopped know no other key when they start again.
        if self.cluster.is_own or not self.cluster.provider.get("cache_stopped_nodes", True):
            remove(self.key)
        return unreached

    def _public_key(self) -> str:
        if not self.key.exists():
            keygen = [
                "ssh-keygen",
                "-q",
                "-t",
                "ed25519",
                "-N",
                "",
                "-C",
                self.key_comment,
                "-f",
                str(self.key),
            ]
            subprocess.run(keygen, check=True, stdin=subprocess.DEVNULL)
        return self.key.with_suffix(".pub").read_text().strip()

    def _ray(self, action: str, *options: str) -> None:
        remove(package := self.folder / "package")
        self.package.write(package)
        config = self.with_own_key(launcher_config(self.cluster, self.package, package))
        file = self.folder / "cluster.yaml"
        write_durably(file, json.dumps(config, ensure_ascii=False, indent=2).encode())
        environment = os.environ | {
            "PATH": f"{package / 'bin'}:{os.environ['PATH']}",
            "ORCHESTRATE_KNOWN_HOSTS": known_hosts_option(self.known_hosts),
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONUNBUFFERED": "1",
        }
        if (
            self.cluster.is_own
        ):  # Only Ray's first autoscaler knows that a machine of the user's own is the head.
            environment["RAY_UP_enable_autoscaler_v2"] = "0"
        with self.log.open("w") as log:
            status = subprocess.call(
                [sys.executable, "-m", "ray.scripts.scripts", action, "--yes", *options, file],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
            )
        if status:
            raise UserError(f"`ray {action}` failed. The end of {self.log}:\n{_ending(self.log)}")


def _ending(log: Path) -> str:
    """What the failed command printed, without Ray's own traceback or its echo of each command."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", log.read_text(errors="replace"))
    lines = re.split(r".*New status: update-failed", text)[0].splitlines()
    telling = [
        line for line in lines if line.strip() and not re.search(r"VINFO |ClusterState: |^Shared conn", line)
    ]
    return "\n".join(f"  {line}" for line in telling[-LOG_LINES_SHOWN:])
