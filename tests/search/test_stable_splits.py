"""An image's part is a recorded fact of the study, whatever happens to the other images."""

import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.splits import TEST, SplitKey
from orchestrator.driver.dataset import split_dataset
from orchestrator.ledger.records import Description
from orchestrator.ledger.store import open_ledger
from orchestrator.study.cohort import Cohort
from orchestrator.study.defaults import Defaults
from orchestrator.study.schema import Study
from tests.scripted import by_dropout
from tests.toys import picture, sweep_here, toy_study

KEYS = [SplitKey(Cohort(text), draw) for text in ("80/20", "70/10/20", "60/40") for draw in (0, 1)]


class Photos:
    """Each photo has a content, a name, a label and the leaves that it shows. Two leaves in one photo join."""

    def __init__(self, seed):
        self.random, self.photos, self.gone, self.count = np.random.default_rng(seed), {}, {}, 0
        self.classes = ["a", "b", "c"]
        for leaf in range(90):
            self.add({leaf}, leaf % 3)

    def add(self, leaves, label):
        self.count += 1
        self.photos[f"{self.random.random()}"] = {
            "path": f"{self.count}.jpg",
            "label": label,
            "leaves": leaves,
        }

    def edit(self):
        digest, other = self.random.choice(list(self.photos), 2, replace=False)
        photo = self.photos[digest]
        match self.random.integers(9):
            case 0 | 1 | 2:
                self.add({1000 + self.count}, self.count % 3)
            case 3:
                self.add(
                    photo["leaves"] | (self.photos[other]["leaves"] if self.count % 2 else set()),
                    photo["label"],
                )
            case 4:
                self.gone[digest] = self.photos.pop(digest)
            case 5:
                photo["label"] = (photo["label"] + 1) % 3
            case 6:
                photo["path"], self.photos[other]["path"] = self.photos[other]["path"], photo["path"]
            case 7:
                self.classes[photo["label"]] = f"{self.random.random()}"
            case 8 if self.gone:
                self.photos.update([self.gone.popitem()])

    def catalogue(self):
        names = sorted(self.classes)
        rows = sorted((names.index(self.classes[p["label"]]), digest) for digest, p in self.photos.items())
        labels, digests = map(list, zip(*rows, strict=True))
        groups, paths = np.arange(len(rows)), [self.photos[digest]["path"] for digest in digests]
        showing = defaultdict(list)
        for row, digest in enumerate(digests):
            for leaf in self.photos[digest]["leaves"]:
                showing[leaf].append(row)
        for members in showing.values():
            groups[np.isin(groups, groups[members])] = groups[members].min()
        return Catalogue(
            "set", False, "", tuple(names), paths, paths, digests, np.array(labels), groups, None, 0, [], []
        )


def run(ledger, images, keys=KEYS, seed=0):
    data = split_dataset(images, keys, seed, ledger)
    study = Description(Study(name="s", data="d", seed=seed), "", None, False, {}, data.record)
    ledger.describe(study, Defaults(), [], data.images, data.splits)
    return data


@pytest.mark.parametrize("seed", range(12))
def test_no_edit_moves_another_image(tmp_path, seed):
    photos, last = Photos(seed), defaultdict(dict)
    with open_ledger(tmp_path, create=True) as ledger:
        for _ in range(8):
            # The study is narrowed and widened too.
            dropped = KEYS[photos.random.integers(len(KEYS))].cohort if photos.random.random() < 0.5 else None
            keys = [key for key in KEYS if key.cohort != dropped]
            data = run(ledger, images := photos.catalogue(), keys, seed)
            tests = {}
            for key, split in data.splits.items():
                before = np.array([last[key].get(digest, -1) for digest in images.digests])
                for group in set(images.groups):
                    members = images.groups == group
                    (part,) = set(split.parts[members])
                    assert part == min(set(before[members]) - {-1}, default=part) or joined(
                        images, members, last, key
                    )
                    assert part != TEST or set(before[members]) <= {-1, TEST}
                last[key] |= dict(zip(images.digests, split.parts, strict=True))
                tests[key.cohort.split] = set(split.test)
                assert len(split.test) / len(images) == pytest.approx(key.cohort.shares[-1], abs=0.08)
            small = [tests[name] for name in ("80/20", "70/10/20") if name in tests]
            assert all(each == small[0] and each <= tests.get("60/40", each) for each in small)
            for _ in range(10):
                photos.edit()


def joined(images, members, last, key):
    """Whether the group holds an image that was trained on while this split was not in the study."""
    digests = np.array(images.digests)[members]
    return len(digests) > 1 and any(
        last[other].get(digest, TEST) != TEST for other in KEYS for digest in digests
    )


def test_a_new_seed_draws_afresh_and_the_old_one_is_remembered(tmp_path):
    photos = Photos(0)
    with open_ledger(tmp_path, create=True) as ledger:
        first, other, again = (
            run(ledger, photos.catalogue(), seed=seed).splits[KEYS[0]] for seed in (0, 1, 0)
        )
    assert first.names() == again.names() != other.names()


def test_a_photo_that_joins_two_parts_moves_the_test_image_and_says_so(toy_images, tmp_path, capsys):
    data = shutil.copytree(toy_images, tmp_path / "data")
    table = pd.DataFrame({"image": [str(file.relative_to(data)) for file in sorted(data.glob("*/*"))]})
    table = table.assign(label=table.image.str.split("/").str[0], leaf=range(len(table)))

    def parts():
        table.to_csv(data / "labels.csv", index=False)
        _, jobs = sweep_here(toy_study(data / "labels.csv"), tmp_path / "out", by_dropout)
        return pd.read_csv(tmp_path / "out/images.csv").set_index("path")["split 80/20"], jobs

    before, _ = parts()
    tested, trained = (before[before == part].filter(like="rust").index[0] for part in ("test", "train"))
    Image.fromarray(picture(2, np.random.default_rng(9))).save(data / "rust/new.png")
    table.loc[len(table)] = ["rust/new.png", "rust", 99]
    added, jobs = parts()
    assert jobs and added.drop("rust/new.png").sort_index().equals(before.sort_index())
    table = table[:-1]
    (data / "rust/new.png").unlink()
    assert parts()[0].equals(before) and not parts()[1]

    leaves = table.leaf
    table = table.assign(leaf=leaves.where(~table.image.isin([tested, trained]), 99))
    assert parts()[0][[tested, trained]].tolist() == ["train", "train"]
    assert "1 image left the test set of split 80/20" in (said := capsys.readouterr().out) and tested in said
    table = table.assign(leaf=leaves)
    after, jobs = parts()
    assert after[tested] == "train" and jobs


def test_a_guess_about_old_photos_moves_them_only_with_a_new_one(tmp_path):
    photos = Photos(0)

    def guessing(ledger, digests):
        images = photos.catalogue()
        guessed = np.where(np.isin(images.digests, digests), len(images), images.groups)
        data = run(ledger, replace(images, groups=guessed, certain_groups=images.groups))
        return dict(zip(images.digests, data.splits[KEYS[0]].names(), strict=True))

    with open_ledger(tmp_path, create=True) as ledger:
        before = guessing(ledger, [])
        pair = [next(digest for digest in before if before[digest] == part) for part in ("test", "train")]
        photos.add({200}, 0)
        assert before.items() <= guessing(ledger, pair).items()
        photos.add({201}, 0)
        after = guessing(ledger, [*pair, list(photos.photos)[-1]])
    assert dict(before.items() - after.items()) == {pair[0]: "test"}


def test_photos_that_are_converted_and_renamed_keep_their_parts(toy_images, tmp_path):
    data = shutil.copytree(toy_images, tmp_path / "data")

    def parts():
        sweep_here(toy_study(data), tmp_path / "out", by_dropout)
        return pd.read_csv(tmp_path / "out/images.csv").set_index("path")["split 80/20"]

    before, renamed = parts(), {}
    for number, path in enumerate(before.index):
        renamed[path] = f"{path.partition('/')[0]}/photo{number}.jpg"
        Image.open(data / path).save(data / renamed[path], quality=95, subsampling=0)
        (data / path).unlink()
    assert parts().to_dict() == before.rename(renamed).to_dict()
