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
from orchestrator.errors import UserError
from orchestrator.launch.cluster_file import read_cluster_file
from orchestrator.launch.connection import Connection, Unreachable
from orchestrator.launch.download import bring_back
from orchestrator.launch.launcher import Launcher, missing_tools
from orchestrator.launch.lineage import finished_trials
from orchestrator.launch.package import this_package
from orchestrator.launch.provisioning import stamp
from orchestrator.launch.remote_paths import FILES, INPUTS, OUT, TICKET, Place
from orchestrator.launch.upload import Parcel, pack
from orchestrator.ledger.store import FILE
from orchestrator.study.reader import open_study, read_study
from orchestrator.terminal import counted, say

RECONNECTIONS, RECONNECT_SECONDS = 40, 15


@dataclass(frozen=True)
class State:
    """What `head.state` replies. The defaults describe a machine that is not set up."""

    stamp: str | None = None
    out: str = ""
    finished: list[str] = field(default_factory=list)
    parcel: str | None = None
    """Of a job that Ray knows, and whose results are not yet back."""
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
        self.place = Place.of(self.name, self.out)
        self.package = this_package(self.cluster.provider["type"])
        self.head: Connection | None = None
        self.machines_running = False

    def rehearse(self, stop: bool, down: bool) -> None:
        say(f"Cluster  {self.cluster}", style="bold")
        steps = ["Stop the study, if it is running"] if stop else self._rehearse_start()
        steps.append(f"Bring the output folder back to {self.out}")
        steps.append("Tear the cluster down" if down else "Leave the machines running (--down stops them)")
        for number, step in enumerate(steps, 1):
            say(f"  {number}. {step}")
        if missing := missing_tools(self.cluster):
            say(f"First install {' and '.join(missing)} on this machine.", style="yellow")

    def _rehearse_start(self) -> list[str]:
        study = read_study(self.written)
        parcel = pack(study, self.written)
        trials = sum(arm.trials + study.repeats for arm in parcel.arms)
        say(f"Study    {self.name}: {counted(len(parcel.arms), 'arm')}, {counted(trials, 'trial')}")
        return [
            "Bring the cluster up with `ray up`, unless it is up already",
            f"Install orchestrate {self.package.version} on each machine, with {' '.join(self.package.requirements)}",
            f"Send {_contents(parcel)} to ~/{self.place / INPUTS} on the head",
            "Run the sweep there as a Ray job, or reattach to it, and show its progress",
        ]

    def run(self, stop: bool, down: bool) -> int:
        """Returns the sweep's exit status."""
        if missing := missing_tools(self.cluster):
            raise UserError(f"Install {' and '.join(missing)} on this machine first.")
        parcel = None if stop else self._checked_parcel()
        launcher = Launcher(self.cluster, self.package)
        self.head = launcher.head()
        self.machines_running = bool(self.head) and not self.cluster.is_own
        state = self._state()
        self.machines_running |= bool(state.stamp)
        if parcel:
            status = self._follow(self._start(launcher, parcel, state))
        else:
            status = 0
            self._stop(state)
        self._collect()
        if down:
            self._down(launcher)
        return status

    def _checked_parcel(self) -> Parcel:
        study = read_study(self.written)
        parcel = pack(study, self.written)
        with claimed(self.out, Path(study.data.source)):
            return parcel

    def _start(self, launcher: Launcher, parcel: Parcel, state: State) -> State:
        if state.running or state.parcel == parcel.key:
            say(f"Reattaching to '{self.name}' on {self.cluster.name}.")
            if state.parcel != parcel.key:
                say(
                    "It runs as it was before your latest changes. "
                    "To apply them, launch again once it ends, or end it now with --stop.",
                    style="yellow",
                )
            return state
        if state.stamp != stamp(self.cluster, self.package):
            state = self._up(launcher)
        self._send(parcel, state)
        job = self._ask(
            "submit", key=self.place.key, parcel=parcel.key, title=f"'{self.name}' (output folder {self.out})"
        )
        say("The study runs on the cluster. Ctrl-C leaves it running, and the same command reattaches.")
        if os.environ.get("MLFLOW_TRACKING_URI"):
            say("MLFLOW_TRACKING_URI is not sent. To log to that server, set it in head_start_ray_commands.")
        return replace(state, job=job)

    def _up(self, launcher: Launcher) -> State:
        # Ray replaces a rented head whose settings have changed, and its disk goes with it.
        if self.head and self.place.key in self.head.unfetched():
            self._collect()
        # Own machines keep their disks, so only a running study is in the way there.
        refusal = "The cluster needs a restart with this package and cluster file, which must wait"
        self._spare_others(refusal, disks_go=not self.cluster.is_own)
        say(f"Bringing up {self.cluster}. A first installation takes minutes; see {launcher.log} ...")
        self.machines_running = True
        launcher.up()
        self.head = launcher.head()
        if not (state := self._state()).stamp:
            raise UserError(
                "Ray's job server does not answer on the head's port 8265. Compare head_start_ray_commands "
                f"in {self.cluster.file} with those in cluster/ssh.yaml, and see {launcher.log}."
            )
        return state

    def _send(self, parcel: Parcel, state: State) -> None:
        assert self.head
        with claimed(self.out, Path()):
            here, there = finished_trials(self.out), set(state.finished)
            if here - there and there - here:
                raise UserError(
                    f"{self.out} and the cluster each hold trials of this study that the other lacks. "
                    "Rename the folder and give the new name as --out to go on from it, "
                    "or move it away to go on from the cluster's."
                )
            if here - there:
                say(f"Sending the {counted(len(here), 'finished trial')} in {self.out} ...")
                self.head.send(self.out, self.place / OUT)
        say(f"Sending {_contents(parcel)} ...")
        with tempfile.TemporaryDirectory() as folder:
            parcel.lay_out(Path(folder))
            self.head.send(Path(folder), self.place / INPUTS)

    def _follow(self, state: State) -> int:
        assert self.head
        copies = f"{state.out.removesuffix(OUT)}{INPUTS}/{FILES}"
        seen = failures = 0
        while True:
            try:
                for reply in self.head.ask("follow", key=self.place.key, job=state.job, seen=seen):
                    seen, failures = reply["seen"], 0
                    for line in reply["text"].splitlines():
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

    def _collect(self) -> None:
        if self.head and self.head.has(f"{self.place / OUT}/{FILE}"):
            folder = bring_back(self.head, self.place, self.out)
            beside = "" if folder == self.out else f", since {self.out} holds other results or is in use"
            say(f"The results are in {folder}{beside}.")
        else:
            say(f"The cluster holds no results of '{self.name}'.")
        if self.head:
            self.head.run(f"rm -f {self.place / TICKET}")

    def _spare_others(self, refusal: str, disks_go: bool = True) -> None:
        unfetched = self.head.unfetched() if self.head and disks_go else {}
        if others := dict.fromkeys([*self._state().others_running, *unfetched.values()]):
            raise UserError(
                f"{refusal} for {', '.join(others)}: still running, or with results not yet fetched. "
                "Launch that study again to wait for it, or with --stop to end it."
            )

    def _down(self, launcher: Launcher) -> None:
        self._spare_others("The cluster stays up")
        say("Tearing the cluster down ...")
        unreached = launcher.down(self.head)
        self.machines_running = False
        if unreached:
            say(
                f"The head could not reach {', '.join(unreached)}. Ray ends there by itself, without its head."
            )
        say("The cluster is down.")

    def _state(self) -> State:
        reply = self._ask("state", key=self.place.key) or {}
        return State(**{name: reply[name] for name in State.__dataclass_fields__ if name in reply})

    def _ask(self, action: str, **arguments: Any) -> Any:
        replies = list(self.head.ask(action, **arguments)) if self.head else []
        return replies[0] if replies else None


def _contents(parcel: Parcel) -> str:
    files = f" and {counted(len(parcel.files), 'file')} ({parcel.size / 1e6:,.1f} MB)"
    return "the study" + (files if parcel.files else "")
