"""A report's numbers, worked out again with scikit-learn from nothing but the folder's CSV files."""

import re
import warnings
from functools import partial

import numpy as np
import pandas as pd
from pytest import approx
from scipy import special, stats
from sklearn import metrics

from orchestrator.report.spreadsheet import inert

TEXT = dict.fromkeys(("path", "label", "predicted", "class", "arm"), str)
read = partial(pd.read_csv, dtype=TEXT, keep_default_na=False, na_values=[""])


def predictions(out, trial):
    """With each class's probability in a column `p CLASS`, where the folder has them."""
    said, file = read(out / f"predictions/trial-{trial}.csv"), out / f"predictions/trial-{trial}.npz"
    if file.exists():
        saved = np.load(file)
        columns = [f"p {inert(name)}" for name in saved["classes"].tolist()]
        said[columns] = special.softmax(saved["logits"].astype(float), 1)
    return said


def scores_of(said):
    """Every metric, under its name in `summary.csv`."""
    present, pair = sorted(set(said.label)), (said.label, said.predicted)
    macro = metrics.precision_recall_fscore_support(*pair, labels=present, average="macro", zero_division=0)
    right = (said.label == said.predicted) - said.confidence
    ranked = [name for name in present if f"p {name}" in said]
    with warnings.catch_warnings(action="ignore"):
        return {
            "accuracy": metrics.accuracy_score(*pair),
            "loss": said.loss.mean(),
            **dict(zip(("macro_precision", "macro_recall", "macro_f1"), macro[:3], strict=True)),
            "balanced_accuracy": metrics.balanced_accuracy_score(*pair),
            "mcc": metrics.matthews_corrcoef(*pair),
            "kappa": metrics.cohen_kappa_score(*pair),
            "auc": np.mean([metrics.roc_auc_score(said.label == name, said[f"p {name}"]) for name in ranked]),
            "ece": right.groupby(np.ceil(said.confidence * 15)).sum().abs().sum() / len(said),
        }


def check_every_number(out):
    """Of a study that chooses by accuracy. Returns how many numbers were compared, and asserts that each agrees."""
    trials, summary = read(out / "trials.csv"), read(out / "summary.csv")
    complete = trials[(trials.stage == "repeat") & (trials.status == "complete")]
    # A repeat's folds are pooled, in the order of images.csv.
    order = {path: row for row, path in enumerate(read(out / "images.csv").path)}
    said = {
        arm: {
            number: pd.concat(predictions(out, trial) for trial in folds.trial).sort_values(
                "path", key=lambda paths: paths.map(order), ignore_index=True
            )
            for number, folds in rows.groupby("number")
        }
        for arm, rows in complete.groupby("arm")
    }
    cohorts = list(summary.groupby("cohort", sort=False).arm)
    pairs = list(_whole_study(out, said))
    pairs += _scores(out, trials, summary, said)
    pairs += _mistakes(out)
    for number, (_, arms) in enumerate(cohorts, 1):
        pairs += _cohort(out, f"-cohort{number}" * (len(cohorts) > 1), list(arms), said)
    for what, shown, expected in pairs:
        assert np.ravel(shown).astype(float) == approx(np.ravel(expected), abs=2e-6, nan_ok=True), what
    return sum(np.size(expected) for _, _, expected in pairs)


def _cohort(out, suffix, arms, said):
    def table(name, rank=""):
        return read(out / f"tables/{name}{suffix}{rank}.csv")

    ranking = table("ranking").set_index("arm")
    assert list(ranking.index) == arms
    for place, arm in enumerate(arms, 1):
        if arm in said:
            repeats = list(said[arm].values())
            scores = pd.Series(_accuracies(repeats))
            shown = ranking.loc[arm].filter(regex="^n$|^test accuracy|^95%")
            yield arm, shown, [len(scores), *scores.agg(["mean", "std", "min", "max"]), *_interval(repeats)]
            yield from _classes(table("classes", f"-rank{place}"), repeats)
    if arms[0] not in said:
        return
    matrix = table("confusion")
    counts = [
        metrics.confusion_matrix(r.label, r.predicted, labels=matrix["class"]) for r in said[arms[0]].values()
    ]
    yield "confusion", matrix.filter(like="predicted"), sum(counts)
    if len(arms) > 1:
        versus = table("against-leader").set_index("arm")
        yield (
            "less the leader",
            versus.iloc[:, :4],
            _holm([(said[arm], said[arms[0]]) for arm in versus.index]),
        )


def _classes(table, repeats):
    present = table[:-2][table.support[:-2] > 0]
    assert set(present["class"]) == set(repeats[0].label)
    assert table[table.support == 0].recall.isna().all()

    def scores(r):
        each = metrics.precision_recall_fscore_support(
            r.label, r.predicted, labels=present["class"], average=None, zero_division=0
        )
        specificity = [
            metrics.recall_score(r.label != name, r.predicted != name) for name in present["class"]
        ]
        return [*each[:3], each[1], specificity, each[3]]

    each = np.mean([scores(r) for r in repeats], 0).T
    averages = [[*np.average(each[:, :-1], 0, weights), len(repeats[0])] for weights in (None, each[:, -1])]
    columns = ["precision", "recall", "F1", "sensitivity", "specificity", "support"]
    yield "classes", table[table.support > 0][columns], [*each, *averages]


def _scores(out, trials, summary, said):
    """Every test score of `trials.csv`, `summary.csv` and the cost table."""
    cost = read(out / "tables/cost.csv").set_index("arm")
    tested = trials[trials.test_accuracy.notna()].set_index("trial")
    found = pd.DataFrame([scores_of(predictions(out, trial)) for trial in tested.index], tested.index)
    yield "trials", tested[[f"test_{name}" for name in found]], found
    for arm in said:
        means = pd.DataFrame(map(scores_of, said[arm].values())).mean(skipna=False)
        yield arm, summary.set_index("arm").loc[arm, [f"test_{name}_mean" for name in found]], means
        yield f"cost of {arm}", cost.loc[arm].filter(like="test").dropna(), means.dropna()


def _mistakes(out):
    if (file := out / "tables/mistakes.csv").exists():
        trial = re.search(r"model/ is trial (\d+)", (out / "report.html").read_text(encoding="utf-8"))[1]
        shown, said = read(file), predictions(out, trial)
        wrong = said[said.label != said.predicted].sort_values("confidence", ascending=False, kind="stable")
        yield "mistakes", shown.confidence, wrong.drop_duplicates("group").confidence[:12]
        assert len(shown.merge(wrong, on=["path", "label", "predicted"])) == len(shown)


def _whole_study(out, said):
    tables = {file.stem: read(file) for file in (out / "tables").glob("*.csv")}
    shared = set.intersection(*(set(r.path) for repeats in said.values() for r in repeats.values()))
    on_shared = {arm: [r[r.path.isin(shared)] for r in repeats.values()] for arm, repeats in said.items()}
    for arm, row in tables["shared-images"].set_index("arm").iterrows() if "shared-images" in tables else []:
        means = [np.mean(_accuracies(repeats)) for repeats in (said[arm].values(), on_shared[arm])]
        yield f"{arm} on shared images", row.iloc[2:], [*means, *_interval(on_shared[arm])]
    for name in (name for name in tables if "-by-" in name):
        yield from _grid(tables[name], on_shared)
    if "transfer" in tables:
        pairs = []
        for _, row in tables["transfer"].iterrows():
            values = set(row.arms.split(", ")) - {"both"}
            twins = [arm for arm in said if values <= {part.partition("=")[2] for part in arm.split(", ")}]
            scratch, transfer = (
                said[next(a for a in twins if f"init={i}" in a)] for i in ("scratch", "transfer")
            )
            means = [np.mean(_accuracies(arm.values())) for arm in (scratch, transfer)]
            yield row.arms, row.iloc[1:3], means
            pairs.append((transfer, scratch))
        yield "transfer", tables["transfer"].iloc[:, 3:7], _holm(pairs)


def _grid(table, on_shared):
    sides = [name for name in table if "=" not in name]
    for _, row in table.iterrows():
        for across in (name.removesuffix(" average") for name in table if name.endswith(" average")):
            wanted = {across, *(f"{name}={row[name]}" for name in sides)}
            for arm in (arm for arm in on_shared if set(arm.split(", ")) == wanted):
                scores = _accuracies(on_shared[arm])
                shown = row[[f"{across} {name}" for name in ("average", "minimum", "maximum", "n")]]
                yield arm, shown, [np.mean(scores), min(scores), max(scores), len(scores)]


def _accuracies(repeats):
    return [metrics.accuracy_score(r.label, r.predicted) for r in repeats]


def _variances(values, groups, alpha):
    """V, G, the seeds' own variance and Student's margin over seeds, as the manual has them."""
    repeats, images = values.shape
    totals = pd.DataFrame(values.T - values.mean(1)).groupby(groups.to_numpy()).sum() / images
    by_group, effective = (
        totals.mean(axis=1).var() * len(totals),
        images**2 / (groups.value_counts() ** 2).sum(),
    )
    if repeats == 1:
        return by_group, effective, 0, 0
    by_seed, noise = (
        stats.sem(values.mean(1)) ** 2,
        totals.var(axis=1).sum() / repeats * len(totals) / (len(totals) - 1),
    )
    student = stats.t.isf(alpha / 2, repeats - 1) * np.sqrt(
        max(by_seed - 0.4 * (alpha / 0.05) ** 2 * noise, 0)
    )
    return by_group, effective, max(by_seed - noise, 0), student


def _hits(repeats):
    return np.array([r.label == r.predicted for r in repeats], float)


def _interval(repeats):
    hits = _hits(repeats)
    p, (r, n), z = hits.mean(), hits.shape, stats.norm.isf(0.025)
    variance, groups, seeds, student = _variances(hits, repeats[0].group, 0.05)
    effect = max((variance * n * n + n / groups / 2 / r**0.5) / (n * p * (1 - p) + 0.5), r**-0.5)
    size = n / effect * (z / stats.t.isf(0.025, groups - 1)) ** 2
    jeffreys = stats.beta.ppf([0.025, 0.975], p * size + 0.5, (1 - p) * size + 0.5)
    joint = p + np.array([-1, 1]) * np.hypot(jeffreys - p, z * seeds**0.5)
    angles = np.arcsin(p**0.5) + np.array([-1, 1]) * (student and student / 2 / (p * (1 - p)) ** 0.5)
    alone = np.sin(np.clip(angles, 0, np.pi / 2)) ** 2
    return np.clip([min(joint[0], alone[0]), max(joint[1], alone[1])], 0, 1)


def _difference(first, second, alpha):
    numbers = sorted(set(first) & set(second))
    gaps = _hits(first[n] for n in numbers) - _hits(second[n] for n in numbers)
    variance, groups, seeds, student = _variances(gaps, first[numbers[0]].group, alpha)
    by_group = stats.t.isf(alpha / 2, groups - 1) * np.sqrt(variance + 1 / (4 * groups**2 * len(gaps)))
    margin = max(np.hypot(by_group, stats.norm.isf(alpha / 2) * seeds**0.5), student)
    return [len(numbers), gaps.mean(), *np.clip([gaps.mean() - margin, gaps.mean() + margin], -1, 1)]


def _holm(pairs):
    rows, left = {}, range(len(pairs))
    for _ in pairs:
        rows |= {index: _difference(*pairs[index], 0.05 / len(left)) for index in left}
        left = [index for index in left if rows[index][2] <= 0 <= rows[index][3]]
    return list(rows.values())
