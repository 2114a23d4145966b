"""A launch: cluster up, study there, progress and results back, cluster down."""

import os
import shlex
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.driver.folder import claimed
from orchestrator.driver.plan import check_study
from orchestrator.driver.plan_text import trials_line
from orchestrator.errors import UserError
from orchestrator.launch.cluster_file import read_cluster_file
from orchestrator.launch.download import SyncRecord, digests, download, finished_trials
from orchestrator.launch.launcher import Launcher, missing_tools
from orchestrator.launch.provisioning import PYTHON, setup_key, this_package
from orchestrator.launch.remote_paths import FILES, INPUTS, JOB_FILE, OUT, RemoteFolder, anonymous
from orchestrator.launch.ssh import Connection, Unreachable
from orchestrator.launch.upload import Upload, prepare_upload
from orchestrator.ledger.store import FILE
from orchestrator.study.reader import open_study
from orchestrator.terminal import counted, say

RECONNECTIONS, RECONNECT_SECONDS = 40, 15


@dataclass(frozen=True)
class State:
    """What `head.state` replies. The defaults describe a machine that is not set up."""

    setup_key: str | None = None
    out: str = ""
    finished: list[str] = field(default_factory=list)
    upload: str | None = None
    """The upload's key, if Ray knows the job and its results are not yet back."""
    job: str = ""
    running: bool = False
    others_running: list[str] = field(default_factory=list)


class Launch:
    def __init__(
        self, cluster_file: Path, study: str, data: str | None, out: Path | None, sets: Sequence[str]
    ) -> None:
        self.cluster = read_cluster_file(cluster_file.expanduser())
        self.written = open_study(study, data, sets)
        # Only the name is needed to stop a study, which must work even once its file has a mistake.
        self.name = str(self.written.content.get("name", self.written.name))
        self.out = Path(out or Path("runs") / self.name).expanduser().resolve()
        self.out_was_given = bool(out)
        self.remote = RemoteFolder.of(self.name, self.out, SyncRecord.read(self.out).origin)
        self.package = this_package(self.cluster.provider["type"])
        self.head: Connection | None = None
        self.machines_running = False

    def dry_run(self, stop: bool, down: bool) -> None:
        say(f"Cluster  {self.cluster}", style="bold")
        steps = ["Stop the study, if it is running"] if stop else self._planned_start()
        steps.append(f"Bring the output folder back to {self.out}")
        steps.append("Tear the cluster down" if down else "Leave the machines running (--down stops them)")
        for number, step in enumerate(steps, 1):
            say(f"  {number}. {step}")
        if missing := missing_tools(self.cluster):
            say(f"First install {' and '.join(missing)} on this machine.", style="yellow")

    def _planned_start(self) -> list[str]:
        checked = check_study(self.written, self.out)
        upload = prepare_upload(checked)
        say(f"Study    {self.name}: {counted(len(checked.arms), 'arm')}")
        say(trials_line(checked))
        return [
            "Bring the cluster up with `ray up`, unless it is up already",
            f"Install orchestrate {self.package.distribution.version} on each machine, with Python {PYTHON} "
            f"and {' '.join(self.package.requirements)}",
            f"Send {_contents(upload)} to ~/{self.remote / INPUTS} on the head",
            "Run the sweep there as a Ray job, or reattach to it, and show its progress",
        ]

    def run(self, stop: bool, down: bool) -> int:
        """Run or stop the study, fetch its results, and return the sweep's exit status."""
        if missing := missing_tools(self.cluster):
            raise UserError(f"Install {' and '.join(missing)} on this machine first.")
        upload = None if stop else self._checked_upload()
        launcher = Launcher(self.cluster, self.package)
        self.head = launcher.head()
        self.machines_running = bool(self.head) and not self.cluster.is_own
        state = self._state()
        self.machines_running |= bool(state.setup_key)
        if upload:
            status = self._follow(self._start(launcher, upload, state))
        else:
            status = 0
            self._stop(state)
        self._download()
        if down:
            self._down(launcher)
        return status

    def _checked_upload(self) -> Upload:
        checked = check_study(self.written, self.out)
        study, upload = checked.study, prepare_upload(checked)
        with claimed(self.out, Path(study.data.source)) as ledger:
            local = ledger.description()
            record, file = SyncRecord.read(self.out), self.written.file and self.written.file.resolve()
            if file and file.parent != self.out:
                earlier = Path(record.study_file or (local and local.origin) or file)
                if not self.out_was_given and earlier.exists() and not earlier.samefile(file):
                    raise UserError(
                        f"{self.out} holds another study of the same name, from {earlier}. Give this one a `name` "
                        f"or an --out of its own. To go on there all the same, pass --out {self.out}."
                    )
                record.study_file = str(file)
            record.write(self.out)
            return upload

    def _start(self, launcher: Launcher, upload: Upload, state: State) -> State:
        if self.head and self.cluster.is_own:
            for failure in launcher.authorize(self.head):
                say(f"{failure}\nThat worker is left out until the next launch.", style="yellow")
        if state.running or state.upload == upload.key:
            say(f"Reattaching to '{self.name}' on {self.cluster.name}.")
            if state.upload != upload.key:
                say(
                    "It runs as it was before your latest changes. "
                    "To apply them, launch again once it ends, or end it now with --stop.",
                    style="yellow",
                )
            return state
        if state.setup_key != setup_key(self.cluster, self.package):
            state = self._up(launcher)
        self._send(upload, state)
        job = self._ask(
            "submit",
            key=self.remote.key,
            upload=upload.key,
            title=f"'{self.name}' (output folder {self.out})",
        )
        say("The study runs on the cluster. Ctrl-C leaves it running, and the same command reattaches.")
        if os.environ.get("MLFLOW_TRACKING_URI"):
            say("MLFLOW_TRACKING_URI is not sent. To log to that server, set it in head_start_ray_commands.")
        return replace(state, job=job)

    def _up(self, launcher: Launcher) -> State:
        # Ray replaces a rented head whose settings have changed, and its disk goes with it.
        if self.head and self.remote.key in self.head.unfetched():
            self._download()
        # Own machines keep their disks, so only a running study is in the way there.
        refusal = "The cluster needs a restart with this package and cluster file, which must wait"
        self._refuse_if_others(refusal, disks_go=not self.cluster.is_own)
        say(f"Bringing up {self.cluster}. A first installation takes minutes; see {launcher.log} ...")
        self.machines_running = True
        launcher.up()
        self.head = launcher.head()
        if not (state := self._state()).setup_key:
            raise UserError(
                "Ray's job server does not answer on the head's port 8265. Compare head_start_ray_commands "
                f"in {self.cluster.file} with those in cluster/ssh.yaml, and see {launcher.log}."
            )
        return state

    def _send(self, upload: Upload, state: State) -> None:
        assert self.head
        with claimed(self.out, Path()):
            here, there = finished_trials(self.out), set(state.finished)
            if here - there and there - here:
                raise UserError(
                    f"{self.out} and the cluster each hold trials of this study that the other lacks. "
                    "Rename the folder and give the new name as --out to go on from it, "
                    "or move it away to go on from the cluster's."
                )
            # Also when both hold the same trials, since a report written here has changed files.
            if here - there or (here == there and not state.job):
                say(f"Sending {self.out}, with {counted(len(here), 'finished trial')} ...")
                record = replace(SyncRecord.read(self.out), digests=digests(self.out))
                self.head.send(self.out, self.remote / OUT)
                record.write(self.out)
        say(f"Sending {_contents(upload)} ...")
        with tempfile.TemporaryDirectory() as folder:
            upload.lay_out(Path(folder))
            self.head.send(Path(folder), self.remote / INPUTS)

    def _follow(self, state: State) -> int:
        assert self.head
        copies = f"{state.out.removesuffix(OUT)}{INPUTS}/{FILES}"
        seen = failures = 0
        while True:
            try:
                for reply in self.head.ask("follow", key=self.remote.key, job=state.job, seen=seen):
                    seen, failures = reply["seen"], 0
                    for line in reply["text"].splitlines():
                        line = line.replace(copies + anonymous(Path.home()), str(Path.home()))
                        say(line.replace(copies, "").replace(state.out, shlex.quote(str(self.out))))
                    if "problem" in reply:
                        say(f"The sweep ended abruptly: {reply['problem']}", style="red")
                    if "status" in reply:
                        return reply["status"]
                raise UserError(
                    "The head no longer has orchestrate installed. The same command sets it up again."
                )
            except Unreachable:
                if (failures := failures + 1) > RECONNECTIONS:
                    raise
                if failures == 1:
                    say("The connection is lost, which does not stop the study. Trying again ...")
                time.sleep(RECONNECT_SECONDS if failures > 1 else 1)

    def _stop(self, state: State) -> None:
        if state.running:
            say(f"Stopping '{self.name}' ...")
            self._ask("stop", job=state.job)
            while self._state().running:
                time.sleep(1)

    def _download(self) -> None:
        if self.head and self.head.has(f"{self.remote / OUT}/{FILE}"):
            folder = download(self.head, self.remote, self.out)
            beside = (
                "" if folder == self.out else f", since {self.out} is in use or holds something in their way"
            )
            say(f"The results are in {folder}{beside}.")
        else:
            say(f"The cluster holds no results of '{self.name}'.")
        if self.head:
            self.head.run(f"rm -f {self.remote / JOB_FILE}")

    def _refuse_if_others(self, refusal: str, disks_go: bool = True) -> None:
        unfetched = self.head.unfetched() if self.head and disks_go else {}
        if others := dict.fromkeys([*self._state().others_running, *unfetched.values()]):
            raise UserError(
                f"{refusal} for {', '.join(others)}: still running, or with results not yet fetched. "
                "Launch that study again to wait for it, or with --stop to end it."
            )

    def _down(self, launcher: Launcher) -> None:
        self._refuse_if_others("The cluster stays up")
        say("Tearing the cluster down ...")
        unreached = launcher.down(self.head)
        self.machines_running = False
        if unreached:
            say(
                f"The head could not reach {', '.join(unreached)}. Ray ends there by itself, "
                "and the cluster's key that is still listed there has been destroyed."
            )
        say("The cluster is down.")

    def _state(self) -> State:
        reply = self._ask("state", key=self.remote.key) or {}
        return State(**{name: reply[name] for name in State.__dataclass_fields__ if name in reply})

    def _ask(self, action: str, **arguments: Any) -> Any:
        replies = list(self.head.ask(action, **arguments)) if self.head else []
        return replies[0] if replies else None


def _contents(upload: Upload) -> str:
    files = f" and {counted(len(upload.files), 'file')} ({upload.size / 1e6:,.1f} MB)"
    return "the study" + (files if upload.files else "")
