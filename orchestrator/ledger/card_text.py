"""A model's card as Markdown, for whoever is handed the model's folder and nothing else."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.metrics import METRICS, Scores, score_text
from orchestrator.study.recipe import shown
from orchestrator.terminal import counted, printable

if TYPE_CHECKING:
    from orchestrator.ledger.models import ModelCard

SMOKE_WARNING = (
    "This model comes from a smoke run, which only checks that a study works. Its answers mean nothing."
)


def card_text(card: ModelCard) -> str:
    settings = card.recipe.in_effect() | {"augment": card.recipe.plain("augment")}
    sections = {
        "Classes": [f"- {_code(name)}" for name in card.classes],
        "Scores": list(_scores(card)),
        "Data and licences": list(_origins(card)),
        "Limits": list(_limits(card)),
        "Use": list(_use(card)),
        "Recipe": [
            f"- {name}: {_code(shown(value))}" for name, value in settings.items() if value is not None
        ],
    }
    blocks = [
        f"# A classifier of leaf photos, trained on {_code(card.data)}",
        *[f"**{SMOKE_WARNING}**"] * card.smoke,
        f"{_code(card.recipe.model)} at {card.recipe.image_size} px, from trial {card.trial} ({card.stage}) "
        f"of the arm {_code(card.arm)}.",
        *("\n".join([f"## {title}", "", *lines]) for title, lines in sections.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def _scores(card: ModelCard) -> Iterator[str]:
    yield (
        "These are this very model's scores, on photos that it was not trained on."
        if card.test
        else ("This model was not tested on photos that were held out of its data.")
    )
    sets = {"Test photos": card.test} if card.test else {}
    sets |= {f"External set {_code(name)}": scores for name, scores in card.external.items()}
    yield from [""] * bool(sets)
    yield from (f"- {name}: {_figures(scores)}" for name, scores in sets.items())


def _figures(scores: Scores) -> str:
    return ", ".join(
        f"{METRICS[name].label} {score_text(name, scores[name])}" for name in METRICS if name in scores
    )


def _origins(card: ModelCard) -> Iterator[str]:
    yield f"- Trained on {counted(card.images, 'image') + ' of ' if card.images else ''}{_code(card.data)}."
    yield (
        f"- Credit for the data: {_code(card.credit)}"
        if card.credit
        else ("- The data came with no credit or licence. Ask its owner before you pass the model on.")
    )
    if card.recipe.init == "scratch":
        yield "- No pretrained weights were used."
    elif card.recipe.weights:
        yield f"- It started from the weights in {_code(card.recipe.weights)}, whose licence is not recorded."
    elif card.licence:
        yield f"- It started from pretrained weights whose licence timm gives as {_code(card.licence)}."
    else:
        yield "- It started from pretrained weights for which timm gives no licence."


def _limits(card: ModelCard) -> Iterator[str]:
    if card.synthetic:
        yield "- Its training images were drawn by a program. It knows nothing of real leaves."
    yield "- It names one of its classes for any picture at all, even of another crop, a hand or soil."
    if card.knows_familiar:
        yield "- Do not rely on a label where `familiar` is false: the photo is unlike those that it learnt from."
        yield "- A disease that is not among its classes often passes as familiar, and gets a wrong label."
    yield "- Scores and confidences hold for photos like its own. Another camera, site or season can lower them."
    yield "- Check it on labelled photos of your own, with `orchestrate evaluate`, before you act on its answers."


def _use(card: ModelCard) -> Iterator[str]:
    flag, argument = (
        (" --trust-code", ", trust_code=True") if card.recipe.code.keys() - {"loss"} else ("", "")
    )
    yield (
        "In this folder, with `orchestrate` installed"
        + " and once you have read its Python code" * bool(flag)
        + ":"
    )
    yield f"\n```sh\norchestrate predict . photo.jpg{flag}\n```"
    yield f'\n```python\nimport orchestrator\n\norchestrator.load_model("."{argument}).predict("photo.jpg")\n```'


def _code(text: str) -> str:
    """A user's text as a code span, inside which nothing is markup."""
    text = " ".join(printable(text).splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
