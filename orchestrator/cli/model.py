"""The commands that use a saved model."""

import csv
import gc
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from orchestrator.cli.data import DataKeys, Source
from orchestrator.errors import UserError

if TYPE_CHECKING:
    from orchestrator.inference.model import Model

Folder = Annotated[Path, Argument(metavar="DIR", help="A study's output folder, or a model folder.")]
Arm = Annotated[
    str | None, Option(metavar="NAME", help="Another arm than the winner, named as in summary.csv.")
]
Trust = Annotated[bool, Option("--trust-code", help="Run the Python code that the model carries.")]
CALIBRATION_IMAGES, CHECKED_IMAGES = 100, 1000
FLAGS = {True: "true", False: "false", None: ""}


def predict(
    folder: Folder,
    images: Annotated[list[str], Argument(help="Photos, or folders of them.")],
    explain: Annotated[
        Path | None, Option(metavar="OUTDIR", help="Write a Grad-CAM overlay of each photo there.")
    ] = None,
    top: Annotated[int, Option(metavar="K", min=1, help="List the K likeliest classes of each photo.")] = 1,
    arm: Arm = None,
    trust_code: Trust = False,
) -> None:
    """Diagnose photos. Prints CSV: path,label,confidence,familiar."""
    model = _load(folder, arm, trust_code)
    from orchestrator.inference.overlays import Overlays
    from orchestrator.inference.photos import gather
    from orchestrator.report.spreadsheet import inert
    from orchestrator.terminal import counted, printable, say

    photos, done, unfamiliar = gather(images), 0, 0
    overlays = Overlays(model, explain) if explain else None
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["path", *model.ranked_columns(top), "familiar"])
    for found in model.diagnose(photos):
        if found.error:
            say(f"Skipped {found.path}: {found.error}", style="yellow")
            continue
        cells = [found.path, *model.ranked(found, top).values(), FLAGS[found.familiar]]
        table.writerow(inert(printable(cell)) if isinstance(cell, str) else f"{cell:.4f}" for cell in cells)
        unfamiliar += found.familiar is False
        if overlays:
            overlays.write(Path(str(found.path)))
        done += 1
    if not done:
        raise UserError("No photo could be diagnosed.")
    if done < len(photos):
        say(f"Skipped {len(photos) - done:,} of {counted(len(photos), 'photo')}.", style="yellow")
    if unfamiliar:
        say(
            f"Unlike the photos that the model learnt from: {unfamiliar:,} of {counted(done, 'photo')}. "
            "Do not rely on a label where familiar is false.",
            style="yellow",
        )
    if overlays:
        say(f"Wrote {counted(done, 'overlay')} to {explain}.")


def evaluate(
    folder: Folder,
    source: Source,
    sets: DataKeys = None,
    part: Annotated[
        Literal["train", "validation", "test"] | None, Option(help="Only this of the data's own parts.")
    ] = None,
    match: Annotated[
        list[str] | None,
        Option(metavar="THEIRS=OURS", help="Read a class of the data as one of the model's. Repeatable."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    arm: Arm = None,
    trust_code: Trust = False,
) -> None:
    """Score a model on another labelled set."""
    from orchestrator.study.reader import data_spec

    spec, model = data_spec(source, sets), _load(folder, arm, trust_code)
    from orchestrator.inference import evaluation
    from orchestrator.inference.evaluation_text import describe
    from orchestrator.inference.locate import seen_images
    from orchestrator.terminal import printable

    seen = seen_images(folder, model.saved.card.trial)
    result = evaluation.evaluate(model, spec, part, match or (), seen)
    print(json.dumps(vars(result), indent=2) if as_json else printable(describe(result)))


def export(
    folder: Folder,
    onnx: Annotated[Path, Option(metavar="FILE", help="The .onnx file to write.")],
    int8: Annotated[
        bool,
        Option("--int8", help="Make it about a quarter of the size. Needs the study's folder and images."),
    ] = False,
    arm: Arm = None,
    trust_code: Trust = False,
) -> None:
    """Write a model for phones and edge boxes."""
    from orchestrator.inference.locate import locate, sample_images

    place, onnx = locate(folder, arm), onnx.expanduser()
    from orchestrator.data.preprocess import color
    from orchestrator.inference.export import check_target, export_onnx, left_to_app
    from orchestrator.inference.saved import read_model
    from orchestrator.ledger.stages import STAGES
    from orchestrator.terminal import say

    check_target(onnx)
    saved, photos = read_model(place, trust_code), None
    left = left_to_app(saved)
    if int8:
        preprocess = color if left == "color" else saved.preprocessor()
        photos = (
            sample_images(folder, saved.card, "train", CALIBRATION_IMAGES, preprocess),
            sample_images(folder, saved.card, "validation", CHECKED_IMAGES, preprocess),
        )
    say("Exporting and checking the model ...")
    found = export_onnx(saved, onnx, photos)
    if found.int8:
        say(f"Wrote {onnx}, with int8 {found.int8.quantised}.\n{found.int8.table()}")
        if not STAGES[saved.card.stage].validated:
            say(
                "This model was trained on those images too, so both accuracies are higher than on new photos."
            )
    else:
        say(
            f"Wrote {onnx}. Under ONNX Runtime its probabilities are within {found.difference:.0e} of torch's."
        )
    if left != "color":
        say(f"The preprocessing '{left}' is not in the file: apply it to each resized photo.", style="yellow")


def _load(folder: Path, arm: str | None, trust_code: bool) -> Model:
    """This process is ours, so it can be tuned in ways that a caller of `load_model` might not want."""
    from orchestrator.inference.locate import locate
    from orchestrator.training.allocator import keep_freed_pages

    place = locate(folder, arm)
    keep_freed_pages()
    gc.disable()  # Importing torch and timm makes a million objects and no garbage.
    import torch

    from orchestrator.inference.model import load_model

    gc.freeze()
    gc.enable()
    torch.set_num_threads(1)
    return load_model(place, trust_code=trust_code)
