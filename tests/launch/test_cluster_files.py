import json
import shlex
import shutil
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
from orchestrator.launch.provisioning import launcher_config, this_package
from orchestrator.launch.steps import Launch
from orchestrator.study.writer import as_yaml
from tests.toys import toy_study

FILES = Path(__file__).parents[2] / "cluster"
FILLINGS = {
    "ssh": ["10.77.0.1", "10.77.0.2", "10.77.0.3", "user", "key"],
    "aws": ["us-east-1", "ami-0123456789abcdef0"],
    "gcp": ["a-project", "us-central1", "us-central1-a", "projects/a-project/global/images/family/a-family"],
}
needs_keygen = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="OpenSSH is not installed")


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
            part in said
            for part in ("Trials   4 (4 repeat)", "the study and 60 files", "6. Tear the cluster down")
        )
        assert orchestrate(*command, "--data", toy_images, "--set", "train.model=test_resnt") == 2
    assert not (tmp_path / "out").exists() and not (tmp_path / "state").exists()


@needs_keygen
def test_a_rented_head_is_found_and_logged_into_with_the_clusters_key(tmp_path):
    launcher = Launcher(read_cluster_file(filled("aws", tmp_path)), this_package("aws"))
    cloud = mock.Mock(
        **{
            "non_terminated_nodes.side_effect": [[], ["i-1"], OSError("expired")],
            "external_ip": {"i-1": "head"}.get,
        }
    )
    with (
        mock.patch("orchestrator.launch.launcher.sdk.bootstrap_config", lambda config, **_: config),
        mock.patch("orchestrator.launch.launcher._get_node_provider", return_value=cloud),
    ):
        assert launcher.head() is None
        head = launcher.head()
        assert (head.host, head.auth["ssh_private_key"]) == ("head", str(launcher.key))
        with pytest.raises(UserError, match=r"Cannot ask aws.*expired"):
            launcher.head()


@pytest.mark.parametrize("name", FILLINGS)
@needs_keygen
def test_ray_gets_the_clusters_own_key_which_down_destroys(name, tmp_path):
    launcher = Launcher(read_cluster_file(filled(name, tmp_path)), this_package("local"))
    with mock.patch("subprocess.call", return_value=0):
        launcher.up()
        config = json.loads((launcher.folder / "cluster.yaml").read_text())
        validate_config(prepare_config(config))
        assert config["auth"]["ssh_private_key"] == str(launcher.key)
        assert str(tmp_path / "key") not in str(config)
        public_key = launcher.key.with_suffix(".pub").read_text().strip()
        if name != "ssh":
            assert [public_key in str(kind) for kind in config["available_node_types"].values()] == [True] * 2
        launcher.down(None)
    assert not launcher.key.exists()


def test_rented_machines_refuse_the_users_own_key(tmp_path):
    with pytest.raises(UserError, match=r"Remove 'auth\.ssh_private_key'"):
        read_cluster_file(filled("aws", tmp_path, auth={"ssh_user": "u", "ssh_private_key": "key"}))


def test_a_study_does_not_take_the_default_folder_of_its_namesake(tmp_path, toy_images, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = filled("ssh", tmp_path)
    for name in ("first.yaml", "second.yaml"):
        (tmp_path / name).write_text(as_yaml(toy_study(toy_images)))
    for _ in range(2):
        Launch(cluster, "first.yaml", None, None, ())._checked_upload()
    with pytest.raises(UserError, match=r"another study of the same name, from .*first\.yaml"):
        Launch(cluster, "second.yaml", None, None, ())._checked_upload()
    Launch(cluster, "second.yaml", None, Path("runs/toy"), ())._checked_upload()


def test_two_projects_with_one_name_stay_apart_and_a_moved_one_is_found_again(tmp_path):
    cluster = filled("ssh", tmp_path)
    first, second = (Launch(cluster, "demo", None, tmp_path / name / "runs/demo", ()) for name in "ab")
    assert first.remote != second.remote
    first._checked_upload()
    (tmp_path / "a").rename(tmp_path / "c")
    assert Launch(cluster, "demo", None, tmp_path / "c/runs/demo", ()).remote == first.remote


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
    head.ask.return_value = [{"setup_key": "up", "others_running": running}]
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
