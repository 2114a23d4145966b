import shutil

import pytest

from orchestrator.driver.folder import claimed
from orchestrator.launch.download import point_home, settle
from orchestrator.launch.lineage import finished_trials
from orchestrator.launch.remote_paths import FILES, INPUTS, Place
from orchestrator.ledger.store import open_ledger
from orchestrator.study.reader import open_study, read_study
from tests.report.pages import report
from tests.toys import sweep_here, toy_study

PLACE = Place("toy")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, toy_images):
    """A run, the same one taken further on a head, and an unrelated run of the same study."""
    folder = tmp_path_factory.mktemp("runs")
    for name in ("early", "other"):
        sweep_here(toy_study(toy_images, {"epochs": 1}), folder / name)
    shutil.copytree(folder / "early", folder / "late")
    copies = shutil.copytree(toy_images, folder / (PLACE / INPUTS) / f"{FILES}{toy_images}")
    sweep_here(toy_study(copies, {"epochs": 1}, repeats=2), folder / "late")
    return folder


@pytest.mark.parametrize(
    ("here", "fetched", "expected"),
    [
        (None, "late", {"out": "late"}),
        ("early", "late", {"out": "late"}),
        ("late", "late", {"out": "late"}),
        ("late", "early", {"out": "late"}),
        ("other", "late", {"out": "other", "out-cluster": "late"}),
    ],
)
def test_no_finished_trial_is_lost(here, fetched, expected, runs, tmp_path):
    if here:
        shutil.copytree(runs / here, tmp_path / "out")
    for _ in range(2):
        assert settle(shutil.copytree(runs / fetched, tmp_path / "in"), tmp_path / "out").name == max(
            expected
        )
    assert {folder.name for folder in tmp_path.iterdir()} == set(expected)
    for name, run in expected.items():
        assert finished_trials(tmp_path / name) == finished_trials(runs / run)
        assert (tmp_path / name / "trials.csv").read_text() == (runs / run / "trials.csv").read_text()


def test_the_users_own_figures_stay(runs, tmp_path):
    out = shutil.copytree(runs / "early", tmp_path / "out")
    fetched = shutil.copytree(runs / "late", tmp_path / "in")
    for folder in (out, fetched):
        report(folder)
    (out / "figures" / "mine.svg").write_text("mine")
    assert (settle(fetched, out) / "figures" / "mine.svg").read_text() == "mine"


def test_a_folder_in_use_or_of_other_files_is_left_alone(runs, tmp_path):
    with claimed(busy := shutil.copytree(runs / "early", tmp_path / "busy"), runs / "none"):
        assert settle(shutil.copytree(runs / "late", tmp_path / "in"), busy).name == "busy-cluster"
    (papers := tmp_path / "papers").mkdir()
    (papers / "report.html").write_text("mine")
    assert settle(shutil.copytree(runs / "late", tmp_path / "in"), papers).name == "papers-cluster"
    assert (papers / "report.html").read_text() == "mine" and len(finished_trials(busy)) == 1


def test_fetched_results_name_the_users_own_images(runs, toy_images, tmp_path):
    point_home(out := shutil.copytree(runs / "late", tmp_path / "out"), PLACE)
    assert read_study(open_study(out / "study.yaml")).data.source == str(toy_images)
    with open_ledger(out) as ledger:
        files = ledger.images(ledger.read().data.fingerprint).files
    assert set(files) == set(map(str, toy_images.glob("*/*")))
    assert sweep_here(out / "study.yaml", out)[1] == []
