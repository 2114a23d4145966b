import shutil

import pytest

from orchestrator.driver.folder import claimed
from orchestrator.launch.download import SyncRecord, digests, finished_trials, merge, use_local_paths
from orchestrator.launch.remote_paths import FILES, INPUTS, RemoteFolder
from orchestrator.ledger.store import open_ledger
from orchestrator.study.reader import open_study, read_study
from tests.toys import sweep_here, toy_study

REMOTE = RemoteFolder("toy")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, toy_images):
    """A run, the same one taken further on a head, and an unrelated run of the same study."""
    folder = tmp_path_factory.mktemp("runs")
    for name in ("early", "other"):
        sweep_here(toy_study(toy_images, {"epochs": 1}), folder / name)
    shutil.copytree(folder / "early", folder / "late")
    copies = shutil.copytree(toy_images, folder / (REMOTE / INPUTS) / f"{FILES}{toy_images}")
    sweep_here(toy_study(copies, {"epochs": 1}, repeats=2), folder / "late")
    return folder


def sent(out):
    """Note the folder's files, as launch does when it sends them to the head."""
    SyncRecord("origin", digests(out)).write(out)
    return out


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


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
        sent(shutil.copytree(runs / here, tmp_path / "out"))
    for _ in range(2):
        assert merge(shutil.copytree(runs / fetched, tmp_path / "in"), tmp_path / "out").name == max(expected)
    assert {folder.name for folder in tmp_path.iterdir()} == set(expected)
    for name, run in expected.items():
        assert finished_trials(tmp_path / name) == finished_trials(runs / run)
        assert (tmp_path / name / "trials.csv").read_text() == (runs / run / "trials.csv").read_text()


@pytest.mark.parametrize("when", ["before the launch", "during the run", "before, and edited during"])
def test_the_users_files_stay_wherever_they_are(when, runs, tmp_path):
    out, fetched = (
        shutil.copytree(runs / "early", tmp_path / "out"),
        shutil.copytree(runs / "late", tmp_path / "in"),
    )
    folders = (
        "model",
        "models",
        "pictures",
        "predictions",
        "checkpoints",
        "tables",
        "figures",
        "mine/deep",
        ".",
    )
    mine = {f"{folder}/mine.txt": folder for folder in folders}
    mine["study.yaml"] = "# My comment\n" + (out / "study.yaml").read_text()
    if when == "during the run":
        sent(out)
    for name, text in mine.items():
        write(out / name, text if when != "before, and edited during" else "first")
        if when == "before, and edited during" and name != "study.yaml":
            write(fetched / name, "first")
    if when != "during the run":
        sent(out)
    for name, text in mine.items():
        write(out / name, text)
    expected = digests(fetched)
    assert merge(fetched, out) == out
    assert {name: (out / name).read_text() for name in mine} == mine
    assert {name for name in expected if expected[name] != digests(out)[name]} <= {
        n.removeprefix("./") for n in mine
    }


@pytest.mark.parametrize("name", ["trials.csv", "figures/new.png", "figures"])
def test_results_that_would_replace_a_users_file_go_beside_it(name, runs, tmp_path):
    out = shutil.copytree(runs / "early", tmp_path / "out")
    shutil.rmtree(out / "figures", ignore_errors=True)
    write(sent(out) / name, "mine")
    before = digests(out)
    write(shutil.copytree(runs / "late", tmp_path / "in") / "figures/new.png", "the sweep's")
    assert finished_trials(merge(tmp_path / "in", out)) == finished_trials(runs / "late")
    assert digests(out) == before


def test_what_the_head_has_removed_goes_only_if_it_came_from_there_unchanged(runs, tmp_path):
    out, fetched = tmp_path / "out", shutil.copytree(runs / "early", tmp_path / "in")
    for name in ("old", "edited"):
        write(fetched / "checkpoints" / name, "the sweep's")
    write(merge(fetched, out) / "checkpoints/edited", "mine")
    assert merge(shutil.copytree(runs / "late", fetched), out) == out
    assert [file.name for file in (out / "checkpoints").iterdir()] == ["edited"]
    assert (out / "study.yaml").read_text() == (runs / "late/study.yaml").read_text()


def test_a_folder_in_use_or_of_other_files_is_left_alone(runs, tmp_path):
    with claimed(busy := shutil.copytree(runs / "early", tmp_path / "busy"), runs / "none"):
        assert merge(shutil.copytree(runs / "late", tmp_path / "in"), busy).name == "busy-cluster"
    (papers := tmp_path / "papers").mkdir()
    (papers / "report.html").write_text("mine")
    assert merge(shutil.copytree(runs / "late", tmp_path / "in"), papers).name == "papers-cluster"
    assert (papers / "report.html").read_text() == "mine" and len(finished_trials(busy)) == 1


def test_fetched_results_name_the_users_own_images(runs, toy_images, tmp_path):
    use_local_paths(out := shutil.copytree(runs / "late", tmp_path / "out"), REMOTE)
    assert read_study(open_study(out / "study.yaml")).data.source == str(toy_images)
    with open_ledger(out) as ledger:
        files = ledger.images(ledger.read().data.fingerprint).files
    assert set(files) == set(map(str, toy_images.glob("*/*")))
    assert sweep_here(out / "study.yaml", out)[1] == []
