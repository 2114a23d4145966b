"""One study, killed KILLS times at moments drawn from SEED. Run with -s to see what each kill cut short."""

import itertools
import os
import random
import re
import shutil
import time
from collections import Counter

import pandas as pd
import psutil
import pytest

import orchestrator
from orchestrator.ledger.store import read_study
from tests.sweeps.moments import SIGNS, Moment
from tests.sweeps.watching import (
    OFTEN,
    assert_mlflow_matches_the_table,
    assert_nothing_is_left,
    assert_tidy,
    started,
    wait_for,
    workers,
)
from tests.toys import command, toy_study, write_images

KILLS, SEED = int(os.environ.get("KILLS", "30")), int(os.environ.get("SEED", "0"))
# A short campaign takes the first few.
KINDS = (
    "checkpoint",
    "features",
    "tables",
    "decoding",
    "worker",
    "ledger",
    "mlflow",
    "report",
    "any time",
    "worker",
)
EARLY, LATE = ("decoding", "features", "model"), ("tables", "report")
ENDED = re.compile(r"^Trial (\d+) \(.*\): (?:complete|pruned|failed)", re.MULTILINE)


def draw(chance):
    """In the order in which a study offers them. It is sure to save a model only in its first trial."""
    kinds = list(itertools.islice(itertools.cycle(KINDS), KILLS))
    if len(KINDS) < KILLS:
        kinds[-1] = "model"
    chance.shuffle(kinds)
    return sorted(kinds, key=lambda kind: EARLY.index(kind) if kind in EARLY else 3 + (kind in LATE))


class Campaign:
    def __init__(self, study, folder, chance, kinds):
        self.arguments, self.folder, self.chance, self.to_come = command(study, folder), folder, chance, kinds
        self.out, self.said = folder / "out", folder / "said.txt"
        self.finished, self.hits, self.resumed, self.start_seconds = {}, Counter(), set(), 10

    def run_once(self):
        """Until the driver is killed or ends. Returns its exit status."""
        began, env = time.time(), OFTEN | {"ORCHESTRATE_CACHE": str(self.folder / "cache")}
        with started(self.arguments, self.said, env) as sweep:
            while self.to_come and sweep.poll() is None:
                self.strike(sweep, self.to_come[0], began)
            status = sweep.wait()
        assert_nothing_is_left(sweep)
        self.check_the_ledger()
        return status

    def strike(self, sweep, kind, began):
        driver, evidence = [psutil.Process(sweep.pid)], ""
        if kind == "any time":
            time.sleep(self.chance.uniform(0, self.start_seconds))
        elif kind not in EARLY + LATE:
            ended = len(self.ended())
            wait_for(lambda: len(self.ended()) > ended and workers(sweep), sweep)
            time.sleep(self.chance.uniform(0, 0.5))
        if kind in SIGNS:
            moment = Moment(kind, self.folder, time.time() - 0.01)
            victims = moment.freeze(sweep, lambda: workers(sweep) if kind == "features" else driver)
            assert victims or kind in LATE, f"no {kind} came"
        else:
            victims = [self.chance.choice(workers(sweep))] if kind == "worker" else driver
        if not victims:  # The write was too quick to catch. The next run makes it again.
            (self.out / ".report.json").unlink()
            return
        for victim in victims:
            victim.kill()
        if victims == driver:
            sweep.wait()
        if kind in SIGNS:
            evidence = f", which left {moment.evidence().relative_to(self.folder)}"
        self.hits[self.to_come.pop(0)] += 1
        print(
            f"{self.hits.total():2} {kind}: the {'driver' if victims == driver else 'worker'} after "
            f"{time.time() - began:.1f} s and {len(self.ended())} trials{evidence}"
        )

    def ended(self):
        return ENDED.findall(self.said.read_text())

    def check_the_ledger(self):
        """On a copy, so that a journal is left for the next sweep to roll back."""
        copy = self.folder / "copy"
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        for file in self.out.glob("ledger.db*"):
            shutil.copy(file, copy)
        try:
            trials = read_study(copy).trials
        except orchestrator.UserError:
            trials = []
        now = {t.id: (t.status, t.ended, t.epochs, t.test) for t in trials if t.status != "running"}
        assert {key: now.get(key) for key in self.finished} == self.finished
        assert set(map(int, self.ended())) <= set(now)
        self.finished = now
        self.resumed |= {trial.id for trial in trials if trial.status == "running" and trial.safe_epochs}


@pytest.mark.slow
@pytest.mark.timeout(300 + 60 * KILLS)
def test_no_kill_loses_or_repeats_a_finished_trial(toy_weights, tmp_path):
    chance, trials, repeats = random.Random(SEED), 3 + KILLS, 2 + KILLS // 3
    study = toy_study(
        write_images(tmp_path / "images", per_class=60),
        {"epochs": 12, "init": "transfer", "weights": toy_weights, "views": 4 + KILLS // 2},
        compare={"freeze": [True, False], "optimizer": ["adamw", "sgd"]},
        search={"lr": {"low": 1e-4, "high": 1e-2, "log": True}},
        trials=trials,
        repeats=repeats,
        resources={"cpus": 1},
    )
    campaign = Campaign(study, tmp_path, chance, draw(chance))
    while True:
        status = campaign.run_once()
        assert status in (0, -9), campaign.said.read_text()
        if status == 0 and not campaign.to_come:
            break
    out, table = campaign.out, pd.read_csv(campaign.out / "trials.csv")
    print(f"{len(table)} trials, {len(campaign.resumed)} resumed from a checkpoint: {dict(campaign.hits)}")
    assert campaign.hits.total() == KILLS
    assert max(Counter(campaign.ended()).values()) == 1
    assert sorted(table.trial) == sorted(campaign.finished) == [trial.id for trial in read_study(out).trials]
    assert table.groupby(["arm", "stage"]).size().tolist() == [repeats, trials] * 4
    assert set(table.status) == {"complete", "pruned"}
    log = (out / "sweep.log").read_text()
    assert log.count("lost its worker") >= bool(campaign.hits["features"]) and "damaged" not in log
    assert "Traceback" not in campaign.said.read_text()
    assert_mlflow_matches_the_table(out)
    assert_tidy(out)
    assert len(orchestrator.load_model(out).predict(tmp_path / "images/rust")) == 60
