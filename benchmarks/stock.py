"""A sweep as the tutorials of Ray Tune, Optuna, MLflow and torchvision teach it: the baseline to beat.

    python benchmarks/stock.py FOLDER_OF_CLASSES --out DIR

Only the way Ray starts is borrowed from orchestrate, because Ray's defaults contact outside addresses.
"""

import argparse
import os
from fnmatch import fnmatchcase
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from orchestrator.runtime.local_ray import local_ray  # isort: skip

import timm
import torch
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.search.optuna import OptunaSearch
from torch.utils.data import DataLoader, Subset, random_split
from torchvision import datasets, transforms
from vegetation import ngbvi


class ChosenClasses(datasets.ImageFolder):
    def __init__(self, root, patterns, transform):
        self.patterns = patterns
        super().__init__(root, transform)

    def find_classes(self, directory):
        every, _ = super().find_classes(directory)
        names = [name for name in every if any(fnmatchcase(name, pattern) for pattern in self.patterns)]
        return names, {name: index for index, name in enumerate(names)}


def make_transform(args, augment):
    rotate_flip = [
        transforms.RandomAffine(degrees=180, translate=(0.1, 0.1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
    ]
    return transforms.Compose(
        [
            transforms.Resize((args.image_size, args.image_size)),
            *([ngbvi] if args.preprocess == "ngbvi" else []),
            *(rotate_flip if augment == "rotate_flip" else []),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )


def make_loaders(args):
    plain = ChosenClasses(args.data, args.wanted, make_transform(args, "none"))
    augmented = ChosenClasses(args.data, args.wanted, make_transform(args, args.augment))
    generator = torch.Generator().manual_seed(args.seed)
    training, validation, _test = random_split(plain, [0.64, 0.16, 0.2], generator)
    return (
        DataLoader(Subset(augmented, training.indices), args.batch_size, shuffle=True),
        DataLoader(validation, args.batch_size),
        len(plain.class_to_idx),
    )


def train(config, args):
    train_loader, val_loader, classes = make_loaders(args)
    model = timm.create_model(args.model, pretrained=True, num_classes=classes, drop_rate=config["dropout"])
    if args.freeze:
        model.requires_grad_(False)
        model.get_classifier().requires_grad_(True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=config["lr"])

    for _ in range(args.epochs):
        model.train()
        if args.freeze:
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.eval()
        for images, labels in train_loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        tune.report(validate(model, val_loader))


@torch.no_grad()
def validate(model, loader):
    model.eval()
    loss = correct = 0
    for images, labels in loader:
        logits = model(images)
        loss += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        correct += (logits.argmax(1) == labels).sum().item()
    return {"val_loss": loss / len(loader.dataset), "val_accuracy": correct / len(loader.dataset)}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("--out", type=os.path.abspath, required=True)
    parser.add_argument("--classes", dest="wanted", nargs="+", default=["*"], help="names or globs")
    parser.add_argument("--model", default="mobilenetv2_100")
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--augment", choices=["none", "rotate_flip"], default="none")
    parser.add_argument("--preprocess", choices=["color", "ngbvi"], default="color")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, nargs=2, default=[1e-4, 1e-2], metavar=("LOW", "HIGH"))
    parser.add_argument("--dropout", type=float, nargs=2, default=[0.2, 0.8], metavar=("LOW", "HIGH"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main():
    args = parse_arguments()
    out = Path(args.out)
    out.mkdir(parents=True, exist_ok=True)
    mlflow_logger = MLflowLoggerCallback(f"sqlite:///{out / 'mlflow.db'}", experiment_name="stock")
    with local_ray(cpus=os.cpu_count(), gpus=0):
        results = tune.Tuner(
            tune.with_resources(tune.with_parameters(train, args=args), {"cpu": 1}),
            param_space={"lr": tune.loguniform(*args.lr), "dropout": tune.uniform(*args.dropout)},
            tune_config=tune.TuneConfig(
                metric="val_accuracy",
                mode="max",
                search_alg=OptunaSearch(seed=args.seed),
                num_samples=args.trials,
            ),
            run_config=tune.RunConfig(storage_path=args.out, callbacks=[mlflow_logger]),
        ).fit()
    if results.errors:
        raise SystemExit(f"{len(results.errors)} trials failed: {results.errors[0]}")

    # Each trial's best epoch, which is what orchestrate's trials.csv holds too.
    trials = results.get_dataframe(filter_metric="val_accuracy", filter_mode="max")
    trials["epochs_run"] = [result.metrics["training_iteration"] for result in results]
    trials.to_csv(out / "trials.csv", index=False)


if __name__ == "__main__":
    main()
