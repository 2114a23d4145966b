"""`orchestrate launch` with cluster/ssh.yaml, from a laptop to two hosts that run sshd."""

import csv
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from ruamel.yaml import YAML

from orchestrator.launch.download import finished_trials
from orchestrator.launch.remote_paths import STUDIES, VENV
from orchestrator.study.writer import as_yaml
from tests.cluster.hosts import CHECKOUT, HOME, SYSTEM_PATH, Network, wait_for
from tests.toys import toy_study, write_images

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

PROJECT = 'Ann\'s "best" $project'
LAUNCH = ["orchestrate", "launch", f"{PROJECT}/ssh.yaml", f"{PROJECT}/study.yaml"]
STILL_RUNNING = "The cluster's machines are still running. To stop them: "
SSHD = f"""
HostKey {HOME}/host_key
PermitRootLogin prohibit-password
PasswordAuthentication no
UsePAM no
StrictModes no
"""


def serve(host, public_key):
    """A machine with sshd and the package's dependencies, which it cannot download, but not the package."""
    host.environment = {"HOME": HOME, "PATH": SYSTEM_PATH}
    (host.home / "bin").mkdir()
    shutil.copy(shutil.which(os.environ.get("UV", "uv")), host.home / "bin")
    host.run(sys.executable, "-m", "venv", "--without-pip", VENV)
    libraries = Path(sysconfig.get_path("purelib")).resolve()
    inside = libraries.relative_to(Path(sys.prefix).resolve())
    ray_jobs = Path(sys.prefix).resolve() / "tools/ray-jobs" / inside
    assert ray_jobs.is_dir(), "Ray's job server is missing. Run this through `make test-cluster`."
    (host.home / VENV / inside / "dependencies.pth").write_text(f"{libraries}\n{ray_jobs}\n")
    for info in [*ray_jobs.glob("*.dist-info"), *libraries.glob("*.dist-info")]:  # uv follows no .pth file.
        if not info.name.startswith("orchestrate-"):
            (host.home / VENV / inside / info.name).mkdir(exist_ok=True)
            shutil.copy(info / "METADATA", host.home / VENV / inside / info.name)
    ray = host.home / VENV / "bin/ray"
    ray.write_text(f"#!{HOME}/{VENV}/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
    ray.chmod(0o755)
    path = f"~/bin:{Path(sys.base_prefix, 'bin')}:$PATH"
    for name in (".bashrc", ".profile"):
        (host.home / name).write_text(f"export UV_OFFLINE=1 PATH={path}\n")
    (host.home / ".ssh").mkdir()
    (host.home / ".ssh/authorized_keys").write_text(public_key)
    (host.home / "sshd_config").write_text(SSHD)
    host.run("mkdir", "/run/sshd")
    new_host_key(host)


def new_host_key(host):
    """(Re)start sshd with a key that nobody knows, and return the earlier one."""
    key = host.home / "host_key"
    earlier = key.read_bytes() if key.exists() else None
    key.unlink(missing_ok=True)
    host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "host_key")
    restart_sshd(host)
    return earlier


def restart_sshd(host):
    (host.home / "host_key.pub").unlink(missing_ok=True)
    servers = [process for process in host.processes() if process.name() == "sshd"]
    for server in servers:
        server.kill()
    psutil.wait_procs(servers, 10)
    host.run("/usr/sbin/sshd", "-f", f"{HOME}/sshd_config")


def authorized(host):
    return (host.home / ".ssh/authorized_keys").read_text()


def write_project(laptop, head, worker, weights):
    project = laptop.home / PROJECT
    photos = write_images(project / "leaf photos", per_class=10)
    with (project / "labels 1.csv").open("w") as table:
        rows = [(file.relative_to(project), file.parent.name) for file in photos.glob("*/*.png")]
        csv.writer(table).writerows([("image", "label"), *rows])
    shutil.copy(weights, project / "my weights.safetensors")
    (project / "my filter.py").write_text("def invert(image):\n    return 255 - image\n")
    train = {"init": "transfer", "weights": "my weights.safetensors", "preprocess": "my filter.py:invert"}
    (project / "study.yaml").write_text(as_yaml(toy_study("labels 1.csv", train, repeats=2)))

    cluster = YAML(typ="safe").load(CHECKOUT / "cluster/ssh.yaml")
    cluster["provider"] |= {"head_ip": head.ip, "worker_ips": [worker.ip]}
    cluster["auth"] = {"ssh_user": "root", "ssh_private_key": "the key"}
    # With none on the head, a finished trial shows that the worker was set up.
    for role, cpus in (("head", 0), ("worker", 1)):
        cluster[f"{role}_start_ray_commands"][-1] += f" --num-cpus={cpus} --object-store-memory={100 * 2**20}"
    (project / "ssh.yaml").write_text(as_yaml(cluster))
    return project


def ray_processes(host):
    return [process for process in host.processes() if process.name() in ("raylet", "gcs_server")]


@pytest.fixture
def machines(tmp_path):
    with Network(tmp_path) as network:
        laptop, head, worker = (network.add(name) for name in ("laptop", "head", "worker"))
        (laptop.home / PROJECT).mkdir()
        laptop.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", f"{PROJECT}/the key")
        for host in (head, worker):
            serve(host, (laptop.home / PROJECT / "the key.pub").read_text())
        yield laptop, head, worker


def test_launch_detach_reattach_and_tear_down(machines, toy_weights, tmp_path):
    laptop, head, worker = machines
    project = write_project(laptop, head, worker, toy_weights)
    out = project / "the results"
    launch = [*LAUNCH, "--out", f"{PROJECT}/the results"]

    with (printed := tmp_path / "printed.txt").open("w") as output:
        first = laptop.start(*launch, stdout=output, stderr=subprocess.STDOUT)
    wait_for(lambda: "Ctrl-C" in printed.read_text() or first.poll() is not None, "the job to start", 400)
    assert first.poll() is None, printed.read_text()
    psutil.Process(first.pid).children()[0].send_signal(signal.SIGTERM)
    assert first.wait(30) == 130
    assert printed.read_text().splitlines()[-1].startswith(STILL_RUNNING)

    # The laptop reboots, and so loses Ray's record of the cluster.
    shutil.rmtree(laptop.path("/tmp/ray"))
    (raylet,) = [process for process in ray_processes(head) if process.name() == "raylet"]
    said = laptop.run(*launch, timeout=400).stdout
    assert said.startswith("Reattaching") and "repeat 1): complete" in said and STUDIES not in said
    assert raylet.is_running()
    assert len(earlier := finished_trials(out)) == 2

    for host in (head, worker):
        where = host.run(
            f"{VENV}/bin/python", "-c", "import orchestrator; print(orchestrator.__file__)"
        ).stdout
        assert where.startswith(f"{HOME}/{VENV}/")
        assert "orchestrate-cluster-" in authorized(host)
    secret = (project / "the key").read_bytes()
    for host in (head, worker):
        files = [
            file for file in host.disk.rglob("*") if file.is_file() and file.stat().st_size == len(secret)
        ]
        assert secret not in [file.read_bytes() for file in files]
    shutil.copy(head.home / "ray_bootstrap_key.pem", laptop.home / "cluster_key")
    log_in = [
        "ssh",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
        "-oBatchMode=yes",
        "-icluster_key",
    ]
    laptop.run(*log_in, worker.ip, "true")
    # The head's autoscaler finds an ssh that checks the workers' keys.
    pythons = [process for process in head.processes() if process.name().startswith("python")]
    monitor = next(process for process in pythons if "/autoscaler/" in " ".join(process.cmdline()[:3]))
    as_ray = [
        "ssh",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
        "-iray_bootstrap_key.pem",
    ]
    head.run(*as_ray, worker.ip, "true", env=monitor.environ())
    earlier_key = new_host_key(worker)
    assert "HAS CHANGED" in head.run(*as_ray, worker.ip, "true", env=monitor.environ(), check=False).stdout
    (worker.home / "host_key").write_bytes(earlier_key)
    restart_sshd(worker)

    listeners = head.run("ss", "--listening", "--tcp", "--numeric", "--no-header").stdout
    addresses = [line.split()[3] for line in listeners.splitlines()]
    assert [address for address in addresses if address.endswith(":8265")] == ["127.0.0.1:8265"]
    without_token = "import requests; print(requests.get('http://127.0.0.1:8265/api/jobs/').status_code)"
    assert head.run(f"{VENV}/bin/python", "-c", without_token).stdout == "401\n"

    # A head that has lost its copy, as a newly rented one has, goes on from the laptop's.
    shutil.rmtree(head.home / STUDIES)
    (out / "model/notes.txt").write_text("mine")
    (out / "study.yaml").write_text(commented := "# Mine\n" + (out / "study.yaml").read_text())
    said = laptop.run(*launch, "--set", "repeats=3", timeout=400).stdout
    assert "2 trials are already done" in said and raylet.is_running()
    assert earlier < finished_trials(out) and (out / "model/notes.txt").read_text() == "mine"
    assert (out / "study.yaml").read_text() == commented
    last_line = said.splitlines()[-1]

    with printed.open("w") as output:
        endless = laptop.start(
            *launch, "--set", "train.epochs=100000", stdout=output, stderr=subprocess.STDOUT
        )
    wait_for(lambda: "Starting the workers" in printed.read_text() or endless.poll() is not None, "the sweep")
    other = laptop.run(*launch[:3], "demo", "--stop", "--down", check=False)
    assert other.returncode == 2 and "The cluster stays up for 'toy'" in other.stdout
    # The connection drops, and launch makes a new one.
    for process in head.processes():
        if "root@notty" in " ".join(process.cmdline()):
            process.kill()
    wait_for(lambda: "Trying again" in printed.read_text(), "launch to notice", 30)
    assert last_line.startswith(STILL_RUNNING)
    stop = shlex.split(last_line.removeprefix(STILL_RUNNING))
    assert "Stopping" in laptop.run(*stop[:-1]).stdout
    assert endless.wait(120) == 130, printed.read_text()
    assert printed.read_text().count("Starting the workers") == 1

    # An edited cluster file restarts Ray, and the worker joins again.
    with (project / "ssh.yaml").open("a") as file:
        file.write("idle_timeout_minutes: 10\n")
    said = laptop.run(*launch, "--set", "repeats=4", "--down", timeout=400).stdout
    assert said.startswith("Bringing up")
    assert said.splitlines()[-1] == "The cluster is down."
    wait_for(lambda: not ray_processes(head) + ray_processes(worker), "Ray to end", 10)
    assert not (head.home / "ray_bootstrap_key.pem").exists()
    for host in (head, worker):
        assert authorized(host) == (project / "the key.pub").read_text()
        assert "Permission denied" in laptop.run(*log_in, host.ip, "true", check=False).stdout

    head.kill()
    with (out / "trials.csv").open() as table:
        assert [row["status"] for row in csv.DictReader(table)] == ["complete"] * 4
    assert "</html>" in (out / "report.html").read_text() and (out / "mlflow.db").exists()
    there, photo = f"{PROJECT}/the results", f"{PROJECT}/leaf photos/rust/leaf0_0.png"
    assert "leaf0_0.png" in laptop.run("orchestrate", "predict", there, photo, "--trust-code").stdout
    assert (
        "30 images in 3 classes"
        in laptop.run("orchestrate", "sweep", f"{there}/study.yaml", "--dry-run").stdout
    )


def test_a_bare_machine_gets_this_python_and_a_failed_installation_is_explained(machines, toy_weights):
    laptop, head, worker = machines
    write_project(laptop, head, worker, toy_weights)
    shutil.rmtree(head.home / VENV)
    failed = laptop.run(*LAUNCH, check=False)
    assert failed.returncode == 2 and "no version of ray" in failed.stdout, failed.stdout
    assert "Traceback" not in failed.stdout and failed.stdout.splitlines()[-1].startswith(STILL_RUNNING)
    assert head.run(f"{VENV}/bin/python", "--version").stdout == f"Python {platform.python_version()}\n"


def test_machines_that_are_off_or_whose_key_has_changed_are_explained(machines, toy_weights):
    laptop, head, worker = machines
    project = write_project(laptop, head, worker, toy_weights)

    # The user has logged in to the worker before, and only launch has met the head.
    laptop.run("ssh", "-oStrictHostKeyChecking=accept-new", "-i", f"{PROJECT}/the key", worker.ip, "true")
    for host in (worker, head):
        new_host_key(host)
        failed = laptop.run(*LAUNCH, check=False)
        assert failed.returncode == 2 and f"The host key of {host.ip} has changed" in failed.stdout, (
            failed.stdout
        )
    assert authorized(worker) == (project / "the key.pub").read_text()
    laptop.run("bash", "-c", failed.stdout.partition("forget the old key: ")[2].splitlines()[0])

    worker.kill()
    said = laptop.run(*LAUNCH, "--stop", "--down").stdout
    assert "holds no results" in said and f"could not reach {worker.ip}" in said
    assert said.splitlines()[-1] == "The cluster is down."
    assert authorized(head) == (project / "the key.pub").read_text()

    head.kill()
    failed = laptop.run(*LAUNCH, "--stop", check=False)
    assert failed.returncode == 2 and f"Cannot reach root@{head.ip} over SSH" in failed.stdout
