"""A study on machines that share no disk, while they come and go."""

import csv
import re
import secrets
import shutil
import sqlite3
import subprocess
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from orchestrator.ledger.store import open_ledger
from orchestrator.study.reader import bundled
from orchestrator.study.writer import as_yaml
from tests.cluster.hosts import HOME, Network, wait_for

pytestmark = pytest.mark.cluster

OBJECT_STORE_BYTES = 80 * 2**20
IMAGES, SIZE, REPEATS = 42, 832, 3


def start_ray(host, token, *options):
    # With this file, Ray does not ask metadata addresses which cloud it is in.
    (host.home / "ray_bootstrap_config.yaml").write_text("{}")
    host.environment |= {
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",
    }
    sizes = ["--num-gpus=0", f"--object-store-memory={OBJECT_STORE_BYTES}"]
    host.run("ray", "start", f"--node-ip-address={host.ip}", *sizes, *options)


def write_study(home):
    """Few images, decoded so large that their pixels overflow the object store. The code is on the head alone."""
    random = np.random.default_rng(0)
    for number in range(IMAGES):
        (folder := home / "photos" / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (8, 8, 3), np.uint8)).resize((32, 32)).save(
            folder / f"{number}.png"
        )
    shutil.copytree(bundled()["attention"].with_suffix(""), home / "idea")
    own = {"model": "idea/mine.py:net", "model.backbone": "test_resnet", "loss": "idea/mine.py:poly"}
    train = own | {"init": "scratch", "image_size": SIZE, "epochs": 1, "batch_size": 4}
    study = {
        "data": "photos",
        "train": train | {"augment": "none"},
        "arms": {"With CBAM": {"model.attention": "cbam", "loss.scale": 2}},
        "repeats": REPEATS,
        "final_fit": False,
        "resources": {"cpus": 1},
    }
    (home / "study.yaml").write_text(as_yaml(study))


def test_a_study_survives_losing_one_worker_and_uses_a_new_one(tmp_path):
    with Network(tmp_path) as network:
        head, first, token = network.add("head"), network.add("first"), secrets.token_hex(32)
        start_ray(head, token, "--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false")
        join = (f"--address={head.ip}:6379", "--num-cpus=1")
        start_ray(first, token, *join)
        write_study(head.home)
        out, printed = head.home / "out", tmp_path / "printed.txt"
        with printed.open("w") as output:
            command = ["orchestrate", "sweep", "study.yaml", "--address", "auto", "--out", f"{HOME}/out"]
            sweep = head.start(*command, stdout=output, stderr=subprocess.STDOUT)

        def trials():
            assert sweep.poll() is None, printed.read_text()
            if not (out / "study.yaml").exists():
                return []
            with open_ledger(out) as ledger:
                return ledger.trials()

        wait_for(lambda: any(trial.status == "complete" for trial in trials()), "the first trial")
        first.kill()
        done_before = sum(trial.status == "complete" for trial in trials())
        late = network.add("late")
        start_ray(late, token, *join)
        assert sweep.wait(400) == 0, printed.read_text()

        with (out / "trials.csv").open() as table:
            assert [row["status"] for row in csv.DictReader(table)] == ["complete"] * REPEATS
        assert 0 < done_before < REPEATS, "each worker must have had a share"
        with closing(sqlite3.connect(out / "ledger.db")) as db:
            assert db.execute("SELECT count(*) FROM epochs").fetchone() == (REPEATS,)
        assert (out / "model/code/model/blocks.py").is_file()

        transfers = re.findall(
            r"Node (\S+) received pixels/(\S+) \((\d+) bytes\)", (out / "sweep.log").read_text()
        )
        assert Counter(ip for ip, *_ in transfers) == {first.ip: 1, late.ip: 1}
        for worker in (first, late):
            ((name, size),) = [(name, int(size)) for ip, name, size in transfers if ip == worker.ip]
            (original,) = (head.home / "cache/pixels").glob("*.npy")
            assert (worker.home / "cache/pixels" / name).read_bytes() == original.read_bytes()
            assert size == original.stat().st_size > OBJECT_STORE_BYTES
            for name in ("photos", "idea"):
                assert worker.run("test", "-e", f"{HOME}/{name}", check=False).returncode == 1
