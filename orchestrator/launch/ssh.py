"""Running commands on a cluster's machines and copying folders, over SSH and with host keys checked."""

import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError
from orchestrator.launch.provisioning import IN_ENVIRONMENT
from orchestrator.launch.remote_paths import INSTALLED, JOB_FILE, MARK, STUDIES, SYNC_RECORD, VENV

SSH_FAILED = 255
OPTIONS = {
    "StrictHostKeyChecking": "accept-new",
    "BatchMode": "yes",
    "IdentitiesOnly": "yes",
    "ForwardAgent": "no",
    "LogLevel": "ERROR",
    "ConnectTimeout": "20",
    "ServerAliveInterval": "5",
}


class Unreachable(UserError):
    """SSH itself failed, so a later try may succeed."""


def known_hosts_option(files: list[Path]) -> str:
    """The value of ssh's UserKnownHostsFile. A new host's key is added to the first file."""
    return " ".join(json.dumps(str(file).replace("%", "%%"), ensure_ascii=False) for file in files)


@dataclass(frozen=True)
class Connection:
    host: str
    auth: dict[str, Any]
    known_hosts: list[Path]

    @property
    def ssh(self) -> list[str]:
        options = OPTIONS | {
            "UserKnownHostsFile": known_hosts_option(self.known_hosts),
            "ProxyCommand": self.auth.get("ssh_proxy_command"),
        }
        key = ["-i", self.auth["ssh_private_key"]] if self.auth.get("ssh_private_key") else []
        flags = [f"-o{name}={value}" for name, value in options.items() if value]
        return ["ssh", *flags, *key, "-l", self.auth["ssh_user"]]

    def onward(self, host: str) -> Connection:
        """A connection to `host` through a tunnel over this one, so that the key that logs in stays here."""
        tunnel = shlex.join([*self.ssh, "-W", f"{host}:22", self.host]).replace("%", "%%")
        return replace(self, host=host, auth=self.auth | {"ssh_proxy_command": tunnel})

    def run(self, script: str) -> str:
        """Run a bash script in the home folder, and return its output."""
        done = _run(self._command(script))
        self._check(done.returncode, done.stderr)
        return done.stdout

    def ask(self, action: str, **arguments: Any) -> Iterator[Any]:
        """The replies of a function in `head`, as they come. There are none before the package is installed."""
        call = shlex.join(["-P", "-m", "orchestrator.launch.head", action, json.dumps(arguments)])
        command = f"test -e {INSTALLED} -a -x {VENV}/bin/python || exit 0; {IN_ENVIRONMENT}exec python {call}"
        with (
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(
                self._command(command),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                errors="replace",
            ) as ssh,
        ):
            try:
                for line in ssh.stdout or ():
                    if MARK in line and line.endswith("\n"):  # Login scripts may print as well.
                        yield json.loads(line.partition(MARK)[2])
                status = ssh.wait()
            finally:
                ssh.terminate()
            errors.seek(0)
            self._check(status, errors.read())

    def has(self, path: str) -> bool:
        return "present" in self.run(f"test ! -e {path} || echo present").split()

    def unfetched(self) -> dict[str, str]:
        """The titles of the studies whose results are not back, by key. Known even if the installation broke."""
        find = f"find {STUDIES} -maxdepth 2 -name {JOB_FILE} -exec sed 's/^/{MARK}/' '{{}}' +"
        lines = self.run(f"test ! -d {STUDIES} || {find}").splitlines()
        submitted = [json.loads(line.partition(MARK)[2]) for line in lines if MARK in line]
        return {record["key"]: record["title"] for record in submitted}

    def send(self, folder: Path, there: str) -> None:
        """Make `there` equal to `folder`, with links replaced by what they lead to."""
        self.run(f"mkdir -p {there}")
        self._rsync("--copy-links", f"{folder}/", f"{self.host}:{there}/")

    def fetch(self, there: str, folder: Path, like: Path) -> None:
        """Make `folder` equal to `there`. What `like` already holds does not cross the network."""
        self._rsync("--checksum", f"--copy-dest={like}", f"{self.host}:{there}/", f"{folder}/")

    def _command(self, script: str) -> list[str]:
        return [
            *self.ssh,
            self.host,
            f"bash -c {shlex.quote(script)}",
        ]  # The login shell need not be a POSIX one.

    def _rsync(self, *arguments: str) -> None:
        # rsync splits this itself, and reads a doubled quote as one.
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in self.ssh)
        options = ["--recursive", "--times", "--delete", "--partial", "--rsh", shell]
        options += ["--exclude=/.lock", f"--exclude=/{SYNC_RECORD}"]
        done = _run(["rsync", *options, *arguments])
        if done.returncode:
            raise UserError(
                f"Copying to or from {self.host} failed:\n{_ending(done.stderr)}\nThe same command goes on from here."
            )

    def _check(self, status: int, errors: str) -> None:
        if status == SSH_FAILED and (known := re.search(r"Offending \S+ key in (.+):\d+", errors)):
            raise UserError(
                f"The host key of {self.host} has changed, so another machine may be posing as it. If you know "
                f"that it was reinstalled, forget the old key: ssh-keygen -R {self.host} -f {shlex.quote(known[1])}"
            )
        if status == SSH_FAILED:
            raise Unreachable(
                f"Cannot reach {self.auth['ssh_user']}@{self.host} over SSH: {_ending(errors).strip()}\n"
                "Check that the machine is on, and that the cluster file's key logs in without a prompt."
            )
        if status:
            raise UserError(f"A command failed on {self.host}:\n{_ending(errors)}")


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")


def _ending(errors: str) -> str:
    return "\n".join(f"  {line}" for line in errors.splitlines()[-8:])
