"""Commands and folders to and from the head, over SSH, with the options that Ray's launcher uses."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.autoscaler._private.command_runner import SSHOptions

from orchestrator.errors import UserError
from orchestrator.launch.provisioning import IN_ENVIRONMENT
from orchestrator.launch.remote_paths import INSTALLED, MARK, STUDIES, TICKET, VENV

SSH_FAILED = 255


class Unreachable(UserError):
    """SSH itself failed, so a later try may succeed."""


def ssh_command(auth: dict[str, Any]) -> list[str]:
    options = SSHOptions(
        auth.get("ssh_private_key"),
        ProxyCommand=auth.get("ssh_proxy_command"),
        LogLevel="ERROR",
        BatchMode="yes",
    )
    return ["ssh", *options.to_ssh_options_list(timeout=20), "-l", auth["ssh_user"]]


@dataclass(frozen=True)
class Connection:
    host: str
    auth: dict[str, Any]

    def run(self, command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = _run([*ssh_command(self.auth), self.host, command])
        if check:
            self._check(done.returncode, done.stderr)
        return done

    def ask(self, action: str, **arguments: Any) -> Iterator[Any]:
        """The replies of a function in `head`, as they come. There are none before the package is installed."""
        call = shlex.join(["-P", "-m", "orchestrator.launch.head", action, json.dumps(arguments)])
        command = f"test -e {INSTALLED} -a -x {VENV}/bin/python || exit 0; {IN_ENVIRONMENT}exec python {call}"
        with (
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(
                # The user's login shell need not be a POSIX one.
                [*ssh_command(self.auth), self.host, f"bash -c {shlex.quote(command)}"],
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
        return "present" in self.run(f"test ! -e {path} || echo present").stdout.split()

    def unfetched(self) -> dict[str, str]:
        """The titles of the studies whose results are not back, by key. Known even if the installation broke."""
        find = f"find {STUDIES} -maxdepth 2 -name {TICKET} -exec sed 's/^/{MARK}/' '{{}}' +"
        lines = self.run(f"test ! -d {STUDIES} || {find}").stdout.splitlines()
        tickets = [json.loads(line.partition(MARK)[2]) for line in lines if MARK in line]
        return {ticket["key"]: ticket["title"] for ticket in tickets}

    def send(self, folder: Path, there: str) -> None:
        """Make `there` equal to `folder`, with links replaced by what they lead to."""
        self.run(f"mkdir -p {there}")
        self._rsync("--copy-links", f"{folder}/", f"{self.host}:{there}/")

    def fetch(self, there: str, folder: Path, like: Path) -> None:
        """Make `folder` equal to `there`. What `like` already holds does not cross the network."""
        self._rsync("--checksum", f"--copy-dest={like}", f"{self.host}:{there}/", f"{folder}/")

    def _rsync(self, *arguments: str) -> None:
        # rsync splits this itself, and reads a doubled quote as one.
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in ssh_command(self.auth))
        options = ["--recursive", "--times", "--delete", "--partial", "--exclude=.lock", "--rsh", shell]
        done = _run(["rsync", *options, *arguments])
        if done.returncode:
            raise UserError(
                f"Copying to or from {self.host} failed:\n{_ending(done.stderr)}\nThe same command goes on from here."
            )

    def _check(self, status: int, errors: str) -> None:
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
