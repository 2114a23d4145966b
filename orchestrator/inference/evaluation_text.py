"""An evaluation, as a person reads it."""

from orchestrator.inference.evaluation import Evaluation
from orchestrator.terminal import counted, listed, some


def describe(result: Evaluation) -> str:
    scores = result.scores
    headline = (
        f"Accuracy {scores['accuracy']:.2%} on {counted(result.images, 'image')} of {result.data} "
        f"(arm: {result.arm}).\n"
        f"Macro precision {scores['macro_precision']:.2%}, recall {scores['macro_recall']:.2%}, "
        f"F1 {scores['macro_f1']:.2%}. Loss {scores['loss']:.4f}. Mean confidence {result.mean_confidence:.2%}."
    )
    return "\n\n".join(
        filter(
            None, [_unseen(result), headline, _familiar(result), _table(result), "\n".join(_remarks(result))]
        )
    )


def _unseen(result: Evaluation) -> str:
    if not result.seen:
        return ""
    if not (scores := result.unseen_scores):
        return "The model was trained or validated on every one of these leaves, so no score here is a test."
    return (
        f"Accuracy {scores['accuracy']:.2%} and macro F1 {scores['macro_f1']:.2%} on the "
        f"{counted(result.images - result.seen, 'image')} that the model has not seen. Report these.\n"
        f"The figures below also count {counted(result.seen, 'image')} of leaves that it was trained or validated on."
    )


def _familiar(result: Evaluation) -> str:
    if result.familiar_share is None:
        return ""
    parts = {"familiar": result.familiar_accuracy, "unfamiliar": result.unfamiliar_accuracy}
    scores = listed(f"{score:.2%} on the {name} ones" for name, score in parts.items() if score is not None)
    return f"{result.familiar_share:.1%} of the images are familiar to the model. Accuracy is {scores}."


def _table(result: Evaluation) -> str:
    width = max(len("class"), *(len(row["class"]) for row in result.per_class))
    lines = [f"{'class':<{width}}  precision   recall       F1   images"]
    for row in result.per_class:
        figures = f"{row['precision']:>11.2%}{row['recall']:>9.2%}{row['f1']:>9.2%}{row['support']:>9,}"
        lines.append(f"{row['class']:<{width}}{figures}")
    return "\n".join(lines)


def _remarks(result: Evaluation) -> list[str]:
    remarks = [f"Read '{theirs}' as '{ours}'." for theirs, ours in result.matched.items() if theirs != ours]
    if result.only_in_data:
        names = ", ".join(f"{label} ({counted(n, 'image')})" for label, n in result.only_in_data.items())
        remarks.append(f"Not scored, since the model has no such class: {names}. --match pairs two names.")
    if result.only_in_model:
        names = ", ".join(result.only_in_model)
        remarks.append(
            f"Not in the data, so wrong wherever the model chose them, and not in the averages: {names}."
        )
    if result.excluded:
        files = some([f"{item['path']} ({item['reason']})" for item in result.excluded], 10)
        remarks.append(f"Left out {counted(len(result.excluded), 'file')}: {files}.")
    return remarks + result.notes
