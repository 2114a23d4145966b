"""A report's numbers, worked out again with scikit-learn from nothing but the folder's CSV files."""

from functools import partial

import numpy as np
import pandas as pd
from pytest import approx
from scipy import stats
from sklearn import metrics

TEXT = dict.fromkeys(("path", "label", "predicted", "class", "arm"), str)
read = partial(pd.read_csv, dtype=TEXT, keep_default_na=False, na_values=[""])


def check_every_number(out):
    """Returns how many numbers were compared. Asserts that each agrees."""
    trials, summary = read(out / "trials.csv"), read(out / "summary.csv")
    complete = trials[(trials.stage == "repeat") & (trials.status == "complete")]
    said = {
        arm: {
            t.number: read(out / f"predictions/trial-{t.trial}.csv")
            for t in rows.sort_values("number").itertuples()
        }
        for arm, rows in complete.groupby("arm")
    }
    cohorts = list(summary.groupby("cohort", sort=False).arm)
    pairs = list(_whole_study(out, said, summary))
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
        for arm, row in versus.iterrows():
            yield f"{arm} less the leader", row.iloc[:4], _difference(said[arm], said[arms[0]], len(versus))


def _classes(table, repeats):
    scores = partial(metrics.precision_recall_fscore_support, zero_division=0)
    each = np.mean([scores(r.label, r.predicted, labels=table["class"][:-2]) for r in repeats], 0).T
    averages = [
        [*np.mean([scores(r.label, r.predicted, average=kind)[:3] for r in repeats], 0), len(repeats[0])]
        for kind in ("macro", "weighted")
    ]
    yield "classes", table[["precision", "recall", "F1", "support"]], [*each, *averages]


def _whole_study(out, said, summary):
    tables = {file.stem: read(file) for file in (out / "tables").glob("*.csv")}
    shared = set.intersection(*(set(r.path) for repeats in said.values() for r in repeats.values()))
    on_shared = {arm: [r[r.path.isin(shared)] for r in repeats.values()] for arm, repeats in said.items()}
    for arm, row in tables["cost"].set_index("arm").loc[list(said)].iterrows():
        macro = partial(metrics.precision_recall_fscore_support, average="macro", zero_division=0)
        each = [
            [*_accuracies([r]), r.loss.mean(), *macro(r.label, r.predicted)[:3]] for r in said[arm].values()
        ]
        yield f"cost of {arm}", row.filter(like="test"), np.mean(each, 0)
    for arm, row in tables["shared-images"].set_index("arm").iterrows() if "shared-images" in tables else []:
        means = [np.mean(_accuracies(repeats)) for repeats in (said[arm].values(), on_shared[arm])]
        yield f"{arm} on shared images", row.iloc[2:], [*means, *_interval(on_shared[arm])]
    for name in (name for name in tables if "-by-" in name):
        yield from _grid(tables[name], on_shared)
    if "transfer" in tables:
        for _, row in tables["transfer"].iterrows():
            values = set(row.arms.split(", ")) - {"both"}
            twins = [arm for arm in said if values <= {part.partition("=")[2] for part in arm.split(", ")}]
            scratch, transfer = (
                said[next(a for a in twins if f"init={i}" in a)] for i in ("scratch", "transfer")
            )
            means = [np.mean(_accuracies(arm.values())) for arm in (scratch, transfer)]
            yield row.arms, row.iloc[1:7], [*means, *_difference(transfer, scratch, len(tables["transfer"]))]
    if "mistakes" in tables:
        first = next(iter(said[summary.arm[0]].values()))
        wrong = first[first.label != first.predicted].sort_values(
            "confidence", ascending=False, kind="stable"
        )
        yield "mistakes", tables["mistakes"].confidence, wrong.drop_duplicates("group").confidence[:12]
        assert len(tables["mistakes"].merge(wrong, on=["path", "label", "predicted"])) == len(
            tables["mistakes"]
        )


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
    """The variance of the mean over groups, their effective number, and the seeds' margin, as the manual has them."""
    per_image = pd.Series(values.mean(0) - values.mean()).groupby(groups.to_numpy())
    variance = per_image.sum().var() * per_image.ngroups / len(groups) ** 2
    seeds = stats.t.isf(alpha / 2, len(values) - 1) * stats.sem(values.mean(1)) if len(values) > 1 else 0
    return variance, len(groups) ** 2 / (per_image.size() ** 2).sum(), seeds


def _hits(repeats):
    return np.array([r.label == r.predicted for r in repeats], float)


def _interval(repeats):
    hits = _hits(repeats)
    p, n = hits.mean(), hits.shape[1]
    variance, groups, seeds = _variances(hits, repeats[0].group, 0.05)
    effect = max((variance * n * n + n / groups) / (n * p * (1 - p) + 1), 1)
    size = n / effect * (stats.norm.isf(0.025) / stats.t.isf(0.025, groups - 1)) ** 2
    low = stats.beta.ppf(0.025, p * size, (1 - p) * size + 1)
    high = stats.beta.isf(0.025, p * size + 1, (1 - p) * size) if p < 1 else 1
    return np.clip([p - np.hypot(p - low, seeds), p + np.hypot(high - p, seeds)], 0, 1)


def _difference(first, second, family):
    numbers = sorted(set(first) & set(second))
    gaps = _hits(first[n] for n in numbers) - _hits(second[n] for n in numbers)
    variance, groups, seeds = _variances(gaps, first[numbers[0]].group, 0.05 / family)
    t = stats.t.isf(0.025 / family, groups - 1)
    margin = np.hypot(t * np.sqrt(variance + t * t / 2 / groups**2), seeds)
    return [len(numbers), gaps.mean(), *np.clip([gaps.mean() - margin, gaps.mean() + margin], -1, 1)]
