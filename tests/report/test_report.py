import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.report.made_up import MadeUp
from tests.report.pages import picture_of, report, text_of
from tests.report.recomputed import check_every_number, read

TWO = {"init": ["scratch", "transfer"]}


def accuracy(arm, part):
    return {"scratch": 0.4, "transfer": 0.9}[arm["init"]] - 0.01 * (arm.get("preprocess") == "grayscale")


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Two cohorts of four arms, with a search, pruned trials and a failed repeat."""

    def fate(arm, stage, number):
        if (*arm.values(), stage, number) == ("transfer", "color", "60/40", "repeat", 1):
            return "failed"
        return "pruned" if (stage, number) == ("search", 1) else "complete"

    compare = TWO | {"preprocess": ["color", "grayscale"], "split": ["80/20", "60/40"]}
    search = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "optimizer": ["adamw", "sgd"]}
    study = MadeUp(compare, images=900, trials=2, repeats=5, search=search, accuracy=accuracy, fate=fate)
    out = study.write(tmp_path_factory.mktemp("full") / "study")
    return out, report(out)


def test_every_number_follows_from_the_saved_predictions(full):
    assert check_every_number(full[0]) > 400


def test_the_opening_names_the_winner_its_score_and_its_equals(full):
    out, page = full
    best = read(out / "summary.csv").iloc[0]
    answer = text_of(page, "answer")
    assert answer.startswith("“init=transfer, preprocess=color, split=80/20” wins")
    assert f"{best.test_accuracy_mean:.2%}" in answer
    assert answer.endswith("; “init=transfer, preprocess=grayscale, split=80/20” cannot be told from it.")
    assert "Provisional" not in page


def test_every_table_and_figure_is_a_file_in_every_format(full):
    out, page = full
    for folder, kind, suffixes in (("tables", "table", "csv md tex"), ("figures", "figure", "png pdf")):
        names = [part.partition('"')[0] for part in page.split(f'<details id="{kind}-')[1:]]
        assert {file.name for file in (out / folder).iterdir()} == {
            f"{n}.{s}" for n in names for s in suffixes.split()
        }
    assert picture_of(page, "mistakes") == (out / "figures/mistakes.png").read_bytes()
    assert all("synthetic" in file.read_text() for file in (out / "tables").glob("*.[mt]*"))


def test_failures_and_pruning_are_counted(full):
    out, page = full
    last = read(out / "tables/ranking-cohort2.csv").iloc[-1]
    assert (last.arm, last.n, last.failed) == ("init=transfer, preprocess=color, split=60/40", 4, 1)
    assert "diverged" in text_of(page, "table-failures")
    assert "stopped 8 of 16 search trials, and saved 24 of the search's 64 epochs" in text_of(
        page, "training"
    )


def test_the_methods_say_what_ran(full):
    methods = text_of(full[1], "methods")
    for fact in (
        "made-up leaves (synthetic): 900 images in 3 classes. Credit: Drawn by a test.",
        "540 training, 180 validation and 180 test images",
        "8 arms, which differ in init, preprocess and split",
        "lr (0.0001 to 0.01, log scale) and optimizer (adamw or sgd)",
        " 1 repeat failed",
        "complete repeats per arm: 4 or 5",
    ):
        assert fact in methods


def test_an_unchanged_study_is_not_written_again(full):
    out, _ = full
    before = (out / "report.html").stat().st_mtime_ns
    script = (
        "import sys; from pathlib import Path; from tests.report.pages import report; report(Path(sys.argv[1])); "
        "assert not {'matplotlib', 'torch', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, out], check=True)
    assert (out / "report.html").stat().st_mtime_ns == before


def test_pictures_outlive_the_images_and_a_move(tmp_path):
    out = MadeUp().write(tmp_path / "study")
    before = report(out)
    shutil.rmtree(tmp_path / "photos")
    moved = out.rename(tmp_path / "moved")
    shutil.rmtree(moved / "figures")
    assert report(moved) == before
    assert (np.asarray(Image.open(moved / "figures/leaf.png"))[..., :3] == (40, 220, 60)).all(
        2
    ).sum() > 30_000


@pytest.mark.usefixtures("undrawn")
class TestStates:
    def test_test_images_do_not_choose_the_winner(self, tmp_path):
        def fickle(arm, part):
            return 0.95 if (arm["init"] == "scratch") == (part == "validation") else 0.3

        page = report(MadeUp(TWO, repeats=5, accuracy=fickle).write(tmp_path / "study"))
        assert text_of(page, "answer").startswith("“init=scratch” wins")
        assert "“init=transfer” scored clearly better" in text_of(page, "caveats")

    def test_one_repeat_claims_no_seed_spread(self, tmp_path):
        out = MadeUp(TWO, repeats=1, accuracy=accuracy).write(tmp_path / "study")
        assert "nothing is known about other seeds" in text_of(report(out), "caveats")
        assert read(out / "tables/ranking.csv")["test accuracy sd"].isna().all()
        assert list(read(out / "tables/transfer.csv").verdict) == ["transfer is better, with this one seed"]
        assert check_every_number(out)

    def test_a_search_alone_has_no_test_score(self, tmp_path):
        out = MadeUp(TWO, trials=2, repeats=0, metric="loss", accuracy=accuracy).write(tmp_path / "study")
        answer = text_of(report(out), "answer")
        assert "validation loss of 0.2000 in its best search trial, which is optimistic" in answer
        assert not list(out.glob("predictions/*"))

    def test_a_half_done_study_is_marked_everywhere(self, tmp_path):
        def fate(arm, stage, number):
            return ["complete", "running", None][number + (arm["init"] == "scratch")] if number < 2 else None

        out = MadeUp(TWO, fate=fate).write(tmp_path / "study")
        page = report(out)
        assert "Repeats: 1 of 6 done (1 complete), 2 begun." in text_of(page, "provisional")
        assert "leads so far" in text_of(page, "answer")
        assert all("Provisional" in file.read_text() for file in (out / "tables").glob("*.[mt]*"))

    @pytest.mark.parametrize(("status", "ending"), [("failed", ": see the failed trials."), (None, " yet.")])
    def test_a_study_without_results_says_so(self, tmp_path, status, ending):
        out = MadeUp(TWO, trials=2, fate=lambda arm, stage, n: status if stage == "search" else None)
        assert text_of(report(out.write(tmp_path / "study")), "answer") == f"No arm has a result{ending}"

    def test_a_flawless_arm_is_not_called_certain(self, tmp_path):
        page = report(MadeUp(accuracy=lambda arm, part: 1).write(tmp_path / "study"))
        assert "The only arm, “default”, has a test accuracy of 100.00% (95% interval 9" in text_of(
            page, "answer"
        )
        assert "made no mistake" in page

    def test_files_of_an_earlier_state_go(self, tmp_path):
        out = MadeUp(TWO).write(tmp_path / "study")
        report(out)
        assert len(list(out.glob("tables/transfer.*"))) == 3
        report(MadeUp({"init": ["scratch"]}, repeats=2).write(out))
        assert not [*out.glob("tables/transfer.*"), *out.glob("figures/cost.*")]
        assert sorted(file.name for file in out.glob("predictions/*.csv")) == ["trial-1.csv", "trial-2.csv"]

    def test_pictures_are_made_once_the_images_are_back(self, tmp_path):
        out = MadeUp().write(tmp_path / "study")
        away = (tmp_path / "photos").rename(tmp_path / "away")
        assert "A missing picture" in report(out)
        away.rename(tmp_path / "photos")
        assert "A missing picture" not in report(out)

    def test_a_users_preprocessing_runs_only_when_trusted(self, tmp_path):
        out = MadeUp(train={"augment": "none", "preprocess": "code/abc/mine.py:dark"}).write(
            tmp_path / "study"
        )
        (out / "code/abc").mkdir(parents=True)
        (out / "code/abc/mine.py").write_text(
            f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndark = lambda a: a // 2"
        )
        assert "--trust-code" in report(out)
        assert not (tmp_path / "ran").exists()
        assert "--trust-code" not in report(out, trust_code=True)
        assert (20, 110, 30) in [Image.open(file).getpixel((0, 0)) for file in out.glob("pictures/*")]

    def test_augmented_pictures_come_from_the_training_code(self, tmp_path):
        out = MadeUp(train={"augment": {"brightness": [0.5, 0.5]}}).write(tmp_path / "study")
        report(out)
        assert (20, 110, 30) in [Image.open(file).getpixel((0, 0)) for file in out.glob("pictures/*")]


def test_a_new_report_drops_its_own_stale_files_and_keeps_the_users(tmp_path):
    report(out := MadeUp(trials=3, repeats=1).write(tmp_path / "study"))
    (out / "figures" / "drafts").mkdir()
    mine = [out / "tables" / "edited.tex", out / "figures" / "drafts" / "poster.svg"]
    for file in mine:
        file.write_text("mine")
    assert (out / "figures" / "search.png").exists()
    shutil.copy(MadeUp(trials=0, repeats=1).write(tmp_path / "unsearched") / "ledger.db", out)
    report(out)
    assert [file.read_text() for file in mine] == ["mine", "mine"]
    assert not (out / "figures" / "search.png").exists()
