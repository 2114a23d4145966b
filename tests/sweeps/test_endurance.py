"""Thousands of tiny trials. Run with -s to see the memory and the open files."""

import time

import pandas as pd
import psutil
import pytest

from tests.sweeps.watching import assert_tidy, family, started, workers
from tests.toys import command, toy_study

TRIALS = 2000
# The driver keeps each trial's record, and so does Optuna.
MOST_MEGABYTES, MOST_FILES = 50, 5


def usage(sweep):
    groups = {"driver": [psutil.Process(sweep.pid)], "workers": workers(sweep)}
    groups["Ray"] = set(family(sweep)).difference(*groups.values())
    return {
        (name, figure): sum(map(measure, processes))
        for name, processes in groups.items()
        for figure, measure in (
            ("MB", lambda process: process.memory_info().rss / 1e6),
            ("files", psutil.Process.num_fds),
        )
    }


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_memory_and_open_files_stay_flat(toy_images, tmp_path):
    search = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "dropout": {"low": 0, "high": 0.5}}
    study = toy_study(
        toy_images,
        {"batch_size": 64},
        compare={"optimizer": ["adamw", "sgd"]},
        search=search,
        trials=TRIALS // 2 - 100,
        repeats=100,
    )
    said, out, samples = tmp_path / "said", tmp_path / "out", {}
    with started(command(study, tmp_path), said) as sweep:
        while sweep.poll() is None and (ended := said.read_text().count("\nTrial ")) < TRIALS - 30:
            if ended >= TRIALS // 10:
                samples[ended] = usage(sweep)
            time.sleep(1)
        assert sweep.wait() == 0
    table = pd.DataFrame(samples).T
    tenths = table.groupby(table.index * 10 // TRIALS).median()
    print(tenths.round())
    for (name, figure), growth in (tenths.iloc[-1] - tenths.iloc[0]).items():
        assert growth < (MOST_MEGABYTES if figure == "MB" else MOST_FILES), (name, figure)
    assert len(pd.read_csv(out / "trials.csv")) == TRIALS
    assert_tidy(out)
