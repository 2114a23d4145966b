import copy
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from orchestrator.cli import main
from orchestrator.errors import UserError
from orchestrator.launch.cluster_file import read_cluster_file
from orchestrator.launch.launcher import Launcher
from orchestrator.launch.package import this_package
from orchestrator.launch.provisioning import launcher_config
from orchestrator.study.writer import as_yaml
from tests.toys import toy_study

FILES = Path(__file__).parents[2] / "cluster"
FILLINGS = {
    "ssh": ["10.77.0.1", "10.77.0.2", "10.77.0.3", "user", "key"],
    "aws": ["us-east-1", "ami-0123456789abcdef0"],
    "gcp": ["a-project", "us-central1", "us-central1-a", "projects/a-project/global/images/family/a-family"],
}


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with (
        mock.patch.object(socket.socket, "connect", side_effect=AssertionError) as connect,
        mock.patch.object(socket, "getaddrinfo", side_effect=AssertionError) as look_up,
    ):
        yield
    assert not connect.called and not look_up.called


def filled(name, folder, **changes):
    text = (FILES / f"{name}.yaml").read_text().partition("\n\n")[2]
    for value in FILLINGS[name]:
        text = text.replace("FILL_IN", value, 1)
    (folder / "key").touch()
    (folder / "cluster.yaml").write_text(as_yaml(YAML(typ="safe").load(text) | changes))
    return folder / "cluster.yaml"


def orchestrate(*arguments):
    with (
        mock.patch.object(sys, "argv", ["orchestrate", *map(str, arguments)]),
        mock.patch("signal.signal"),
        mock.patch("gc.freeze"),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code


@pytest.mark.parametrize("name", FILLINGS)
def test_what_goes_to_ray_passes_its_schema_and_the_shell(name, tmp_path):
    cluster = read_cluster_file(filled(name, tmp_path))
    config = prepare_config(launcher_config(cluster, this_package(cluster.provider["type"]), tmp_path))
    validate_config(config)
    commands = [command for key in config if key.endswith("_commands") for command in config[key]]
    subprocess.run(["bash", "-n"], input="\n".join(commands), text=True, check=True)
    assert config["auth_mode"] == "token"
    assert not any("0.0.0.0" in command or "http" in command for command in commands)
    assert all("RAY_USAGE_STATS_ENABLED=0" in command for command in commands if "ray start" in command)


@pytest.mark.parametrize("name", FILLINGS)
def test_the_top_of_a_file_explains_each_blank_that_the_error_names(name):
    with pytest.raises(UserError, match="replace FILL_IN in") as error:
        read_cluster_file(FILES / f"{name}.yaml")
    places = str(error.value).partition("FILL_IN in ")[2].partition(". ")[0].split(", ")
    top = (FILES / f"{name}.yaml").read_text().partition("\n\n")[0]
    assert all(f"#   {place.rpartition('.')[2]} " in top for place in places)


@pytest.mark.parametrize(("name", "spot"), [("aws", "spot"), ("gcp", "SPOT")])
def test_rented_workers_are_spot_gpus_that_scale_from_zero(name, spot, tmp_path):
    config = read_cluster_file(filled(name, tmp_path)).config
    head, worker = config["available_node_types"].values()
    assert spot in str(worker) and spot not in str(head)
    assert worker["min_workers"] == 0 and worker["resources"]["GPU"] and config["idle_timeout_minutes"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_wrokers": 2}, "Ray's schema refuses.*max_wrokers"),
        ({"setup_commands": "ls"}, "Ray refuses|schema refuses"),
        ({"auth_mode": "disabled"}, "token"),
        ({"docker": {"image": "x"}}, "Remove 'docker'"),
        ({"head_start_ray_commands": None}, "open more ports"),
        ({"cluster_name": "a b"}, "cluster_name cannot be 'a b'"),
        ({"auth": None}, "ssh_user is missing"),
        ({"auth": {"ssh_user": "u", "ssh_private_key": "lost"}}, "nothing at .*lost"),
        ({"provider": {"type": "asw"}}, "Did you mean 'aws'"),
        ({"provider": {"type": "local", "head_ip": "a", "worker_ips": "b"}}, "must be a list"),
        ({"provider": {"type": "local", "head_ip": "a", "worker_ips": ["a"]}}, "listed twice"),
        ({"provider": {"type": "local", "head_ip": "-a", "worker_ips": []}}, "head_ip cannot be"),
        ({"provider": None}, "no cluster file"),
    ],
)
def test_mistakes_are_named(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_cluster_file(filled("ssh", tmp_path, **changes))


@pytest.mark.parametrize("name", FILLINGS)
def test_a_dry_run_prints_the_steps_and_does_nothing(name, tmp_path, toy_images, capsys):
    (tmp_path / "toy.yaml").write_text(as_yaml(toy_study("elsewhere")))
    command = [
        "launch",
        filled(name, tmp_path),
        tmp_path / "toy.yaml",
        "--out",
        tmp_path / "out",
        "--dry-run",
    ]
    with mock.patch("subprocess.Popen", side_effect=AssertionError):
        assert orchestrate(*command, "--data", toy_images, "--set", "repeats=4", "--down") == 0
        said = capsys.readouterr().out
        assert all(
            part in said for part in ("4 trials", "the study and 60 files", "6. Tear the cluster down")
        )
        assert orchestrate(*command, "--data", toy_images, "--set", "train.model=test_resnt") == 2
    assert not (tmp_path / "out").exists() and not (tmp_path / "state").exists()


def test_a_rented_head_is_found_with_the_key_that_ray_made(tmp_path):
    cluster = read_cluster_file(filled("aws", tmp_path))
    made = copy.deepcopy(cluster.config) | {"auth": {"ssh_user": "ubuntu", "ssh_private_key": "made.pem"}}
    cloud = mock.Mock(
        **{"non_terminated_nodes.side_effect": [[], ["i-1"]], "external_ip": {"i-1": "head"}.get}
    )
    with (
        mock.patch(
            "orchestrator.launch.launcher.sdk.bootstrap_config", side_effect=[made, made, OSError("expired")]
        ),
        mock.patch("orchestrator.launch.launcher._get_node_provider", return_value=cloud),
    ):
        launcher = Launcher(cluster, this_package("aws"))
        assert launcher.head() is None
        assert vars(launcher.head()) == {"host": "head", "auth": made["auth"]}
        with pytest.raises(UserError, match=r"Cannot ask aws.*expired"):
            launcher.head()


@pytest.mark.parametrize(
    ("running", "unfetched", "fetch", "message"),
    [
        ([], {}, UserError("Copying failed"), "Copying failed"),
        (["'other'"], {}, None, "stays up for 'other'"),
        ([], {"key": "'other'"}, None, "stays up for 'other'"),
    ],
)
def test_machines_that_hold_the_only_copy_of_results_stay_up(
    running, unfetched, fetch, message, tmp_path, capsys
):
    head = mock.Mock()
    head.ask.return_value = [{"stamp": "up", "others_running": running}]
    head.unfetched.return_value, head.has.return_value, head.fetch.side_effect = unfetched, bool(fetch), fetch
    command = [
        "launch",
        str(filled("ssh", tmp_path)),
        "demo",
        "--out",
        str(tmp_path / "it's out"),
        "--stop",
        "--down",
    ]
    with (
        mock.patch("orchestrator.launch.steps.missing_tools", return_value=[]),
        mock.patch(
            "orchestrator.launch.steps.Launcher", **{"return_value.head.return_value": head}
        ) as launcher,
    ):
        assert orchestrate(*command) == 2
    said = capsys.readouterr().err
    assert message in said and not launcher().down.called
    assert said.endswith(f"still running. To stop them: orchestrate {shlex.join(command)}\n")
