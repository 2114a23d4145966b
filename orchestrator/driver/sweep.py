"""A sweep: plan, catalogue, register, train, and write the results."""

import os
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cache import release_entries
from orchestrator.data.catalogue import Catalogue, catalogue
from orchestrator.driver import smoke
from orchestrator.driver.dataset import split_dataset
from orchestrator.driver.external import ExternalSets, external_sets
from orchestrator.driver.folder import claimed, refuse_another_study
from orchestrator.driver.inputs import decode_pixels, fetch_weights
from orchestrator.driver.logfile import logging_to
from orchestrator.driver.plan import Plan
from orchestrator.driver.plan_text import print_plan
from orchestrator.driver.progress import View
from orchestrator.driver.registration import match_arms, register, split_keys
from orchestrator.ledger.records import Trial
from orchestrator.ledger.standings import standing, trials_by_arm
from orchestrator.ledger.store import Ledger
from orchestrator.report.standings_text import show_ranking
from orchestrator.report.writer import write_report
from orchestrator.runtime.local_ray import local_ray
from orchestrator.search.controller import TrialController
from orchestrator.search.jobs import PreparedInputs, RegisteredArm
from orchestrator.search.queue import TrialQueue
from orchestrator.terminal import counted, on_stdout, say
from orchestrator.tracking.mirror import Mirror

if TYPE_CHECKING:
    from orchestrator.report.outputs import Results

LOG = "sweep.log"
MLFLOW_GRACE_SECONDS = 4


@on_stdout()
def run_sweep(plan: Plan, started: float) -> Results:
    """`started` is when the time limit began to run."""
    print_plan(plan)
    try:
        source = Path(plan.study.data.source)
        with _sigterm_interrupts(), claimed(plan.out, source) as ledger, logging_to(plan.out / LOG):
            return _sweep(plan, ledger, started)
    finally:
        release_entries()


def _sweep(plan: Plan, ledger: Ledger, started: float) -> Results:
    images = _checked_images(plan)
    data = split_dataset(images, split_keys(plan), plan.study.seed, ledger)
    external = external_sets(
        plan.study.external, data.catalogue, smoke.IMAGES_PER_CLASS if plan.smoke else None
    )
    past = trials_by_arm(ledger.trials())
    arms = match_arms(plan, data, ledger, past)
    refuse_another_study(plan, images, [arm.record for arm in arms], ledger)
    for note in (*data.notes, *(f"External test set {record}" for record in external.records.values())):
        say(note)
    _reopen_unscored(plan, arms, past, external)
    deadline = plan.study.time_limit and started + plan.study.time_limit
    queue = TrialQueue(plan.study, arms, past, plan.capacity.slots, deadline)
    # While any arm has trials left, each may yet win and so get more.
    needed = [] if queue.done else plan.specs
    # Whatever can refuse the study comes before the ledger takes it as the current one.
    weights = fetch_weights(plan.study, needed)
    with ExitStack() as ray:
        # The workers import torch while the images are decoded.
        scratch = ray.enter_context(_ray_for(plan)) if needed else None
        with _sigterm_interrupts():  # Joining a cluster installs a handler of Ray's own.
            pixels = decode_pixels(external.images, needed)
            code = register(plan, data, external.records, arms, ledger)
        room = plan.capacity.resident_bytes, plan.capacity.lone_threads
        inputs = PreparedInputs(external.images, external.rows, data.splits, pixels, weights, code, *room)
        mirror, trained = Mirror(ledger.read()), False
        try:
            with ray, _sigterm_interrupts():
                _train(plan, queue, ledger, inputs, mirror, scratch)
            trained = True
        finally:
            with _sigterm_interrupts():  # Ray's shutdown has put the system's own handler back.
                results = _conclude(ledger, mirror, in_haste=not trained)
    _sign_off(results, queue)
    return results


def _reopen_unscored(
    plan: Plan, arms: list[RegisteredArm], past: dict[str, list[Trial]], external: ExternalSets
) -> None:
    """Tested trials that lack a score on an external set are run again, since few of their models are kept."""
    wanted = {name: record.fingerprint for name, record in external.records.items()}
    current = [
        trial for arm in arms for trial in standing(arm.record, past[arm.record.id], plan.study).trials
    ]
    if lacking := [
        trial for trial in current if trial.test and not wanted.items() <= trial.externals.items()
    ]:
        say(
            f"To score the external images, {counted(len(lacking), 'trial')} will be run again, with the same seeds."
        )
    for trial in current if lacking else ():
        trial.pooled = {}
    for trial in lacking:
        trial.status, trial.ended, trial.seconds = "running", None, 0


def _checked_images(plan: Plan) -> Catalogue:
    cohorts = {(arm.recipe.split, arm.recipe.grouping) for arm, _ in plan.arms}
    images = catalogue(plan.study.data, pooled=("given", "auto") not in cohorts)
    for note in filter(None, [images.credit, *images.notes]):
        say(note)
    if not images.synthetic:
        say(f"The leaf is known for {images.known_leaf_share:.0%} of the images. {images.grouping}".strip())
    return images.sample(smoke.IMAGES_PER_CLASS) if plan.smoke else images


def _train(
    plan: Plan,
    queue: TrialQueue,
    ledger: Ledger,
    inputs: PreparedInputs,
    mirror: Mirror,
    scratch: Path | None,
) -> None:
    if stored := sum(t.status != "running" for arm in queue.standings for t in arm.trials):
        say(f"{stored:,} trials are already done, and are not run again.")
    view = View(plan, queue)
    controller = TrialController(queue, ledger, inputs, [view.hear, mirror.hear])
    if not scratch:
        return
    if any(net.recipe.freeze for net in plan.specs):
        say("A frozen backbone first runs once on every image and view, so its first trial starts slowly.")
    with view.shown():
        from orchestrator.runtime.tune_adapter import run_trials

        run_trials(controller, plan.capacity, scratch, view.tick, bool(plan.address))


def _ray_for(plan: Plan) -> AbstractContextManager[Path]:
    if plan.address:
        from orchestrator.runtime.cluster import connected_ray

        return connected_ray(plan.address)
    slots, resources = plan.capacity.slots, plan.capacity.resources
    return local_ray(
        slots * resources.workers * resources.cpus, len(plan.machines[0].gpus), plan.capacity.processes
    )


def _conclude(ledger: Ledger, mirror: Mirror, in_haste: bool) -> Results:
    """A sweep that is told to stop writes its tables, and leaves the report for later."""
    from orchestrator.report.outputs import write_outputs

    mirror.finish()
    patience: float = MLFLOW_GRACE_SECONDS
    try:
        study = ledger.read()
        results = write_outputs(ledger, study)
        if any(trial.status != "running" for trial in study.trials):
            show_ranking(study)
        if in_haste:
            say(f"The tables are written. `orchestrate report {_typed(study.folder)}` updates the report.")
        else:
            say("Writing the report ...")
            write_report(ledger, study, trust_code=True)
            mirror.attach_files()
            patience = float("inf")
    finally:
        caught_up = mirror.wait(patience)
    if not caught_up:
        say(f"MLflow is behind ({mirror.error}; see {LOG}). The same command brings it up to date.")
    return results


def _sign_off(results: Results, queue: TrialQueue) -> None:
    if (
        queue.waiting
        or queue.running
        or queue.unstarted().total()
        or not all(arm.finished for arm in queue.standings)
    ):
        say("The time limit ended this run. The same command goes on from each trial's last whole epoch.")
    for arm, cause in results.failures.items():
        say(f"The arm '{arm}' ended without a result. The first cause: {cause}", style="red")
    out, folder = results.out, _typed(results.out)
    say(f"\nThe report is {folder}/report.html. Next:")
    say(f"  orchestrate ui {folder}")
    if (out / "model").is_dir():
        say(f"  orchestrate predict {folder} PHOTOS...")


def _typed(folder: Path) -> str:
    return shlex.quote(os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder))


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """SIGTERM, from a batch system or a spot machine's shutdown, ends a sweep as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
