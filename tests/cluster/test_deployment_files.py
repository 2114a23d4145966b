"""The Docker, Kubernetes and Slurm files pass their validators, and are safe as they are shipped."""

import re
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.cluster.deployment import (
    CHECKOUT,
    DOCKERFILE,
    SECRETS,
    TOOLS,
    compose_config,
    find,
    image_environment,
    instructions,
    services,
    tool,
)
from tests.inference.models import orchestrate

pytestmark = pytest.mark.cluster
CRD = TOOLS / "ray.io_rayjobs.yaml"
OBJECTS = {
    item["kind"]: item
    for file in CHECKOUT.glob("cluster/kuberay*.yaml")
    for item in yaml.safe_load_all(file.read_text())
}
JOB = OBJECTS["RayJob"]
CLUSTER = JOB["spec"]["rayClusterSpec"]
PODS = [group["template"]["spec"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]


@pytest.mark.parametrize(
    ("validator", "file"),
    [
        pytest.param(
            "hadolint",
            DOCKERFILE,
            marks=pytest.mark.skipif(
                not find("hadolint"), reason="install-validators.sh could not download hadolint"
            ),
        ),
        ("shellcheck", "cluster/slurm.sh"),
        ("shellcheck", "tests/cluster/install-validators.sh"),
    ],
)
def test_the_linters_have_nothing_to_say(validator, file):
    done = subprocess.run([tool(validator), CHECKOUT / file], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_image_is_not_root_and_reports_to_nobody():
    assert instructions("USER") == ["1000:1000"]
    environment = image_environment()
    assert environment["RAY_AUTH_MODE"] == "token"
    assert (environment["RAY_USAGE_STATS_ENABLED"], environment["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "")
    assert environment["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert f"echo '{{}}' > {environment['HOME']}/ray_bootstrap_config.yaml" in DOCKERFILE.read_text()


def test_the_build_context_holds_what_the_wheel_needs_and_nothing_else():
    rules = [line for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    assert rules[0] == "*"
    sent = {rule[1:].rstrip("/") for rule in rules if rule[0] == "!"}
    assert sent == {
        "LICENSE",
        "README.md",
        "constraints.txt",
        "hatch_build.py",
        "pyproject.toml",
        "orchestrator",
        "searchspaces",
    }
    wheel = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]
    assert {Path(path).parts[0] for path in (*wheel["packages"], *wheel["force-include"])} <= sent


@pytest.mark.parametrize("name", SECRETS)
@pytest.mark.parametrize("empty", [False, True])
def test_compose_has_no_default_secret(name, empty):
    others = {key: value for key, value in SECRETS.items() if key != name}
    done = compose_config(others | ({name: ""} if empty else {}))
    assert done.returncode
    assert name in done.stderr


def test_compose_publishes_to_loopback_only_and_keeps_secrets_off_command_lines():
    stack = services()
    published = {
        name: [port["host_ip"] for port in one["ports"]] for name, one in stack.items() if "ports" in one
    }
    assert published == {"mlflow": ["127.0.0.1"], "head": ["127.0.0.1"]}
    assert {name for name, one in stack.items() if "database" in one["networks"]} == {"postgres", "mlflow"}
    for service in stack.values():
        assert not {"network_mode", "privileged"} & set(service)
        assert service["cap_drop"] == ["ALL"]
        assert not set(service["environment"]) & set(image_environment())
        assert not any(secret in word for word in service["command"] or () for secret in SECRETS.values())


def test_compose_gives_ray_its_token_and_room_for_its_object_store():
    nodes = [service for service in services().values() if (service["command"] or [""])[0] == "ray"]
    assert len(nodes) == 3
    for node in nodes:
        assert node["environment"]["RAY_AUTH_TOKEN"] == SECRETS["RAY_AUTH_TOKEN"]
        store = node["command"][node["command"].index("--object-store-memory") + 1]
        assert int(node["shm_size"]) > int(store)


def test_composes_volumes_cover_folders_that_the_user_can_write():
    writable = " ".join(re.findall(r"install -d (?:-o orchestrate|-m 1777)[^&]*", DOCKERFILE.read_text()))
    mounts = [mount for one in services().values() if "build" in one for mount in one["volumes"]]
    assert mounts
    assert all(mount.get("read_only") or mount["target"] in writable.split() for mount in mounts)


def closed(schema):
    """Kubernetes refuses or drops a field that the schema lacks, where JSON Schema would let it pass."""
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: closed(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    if "properties" not in schema:
        return schema
    fields = {name: closed(field) for name, field in schema["properties"].items()}
    return {"additionalProperties": False} | schema | {"properties": fields}


@pytest.mark.skipif(not CRD.exists(), reason="install-validators.sh could not download KubeRay's schema")
def test_the_rayjob_fits_kuberays_schema():
    versions = yaml.load(CRD.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = [
        closed(version["schema"]["openAPIV3Schema"])
        for version in versions
        if f"ray.io/{version['name']}" == JOB["apiVersion"]
    ]
    jsonschema.Draft4Validator(schema).validate(JOB)
    assert not jsonschema.Draft4Validator(schema).is_valid(JOB | {"spec": JOB["spec"] | {"entryPoint": "ls"}})


def test_the_pods_and_the_volume_fit_the_kubernetes_schema():
    from kubernetes_validate import ValidationError, validate

    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, "spec": pod} for pod in PODS]
    for item in (*pods, OBJECTS["ConfigMap"], OBJECTS["PersistentVolumeClaim"]):
        validate(item, "1.35", strict=True)
    with pytest.raises(ValidationError):
        validate(pods[0] | {"spec": PODS[0] | {"volume": []}}, "1.35", strict=True)


def test_rays_autoscaler_reads_gpu_workers_that_start_from_none():
    import ray
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    assert CLUSTER["rayVersion"] == ray.__version__
    assert CLUSTER["enableInTreeAutoscaling"]
    cluster = {"metadata": {"name": "orchestrate", "namespace": "default"}, "spec": CLUSTER}
    config = _derive_autoscaling_config_from_ray_cr(cluster)
    head, workers = (config["available_node_types"][name] for name in (config["head_node_type"], "gpu"))
    assert head["resources"]["CPU"] == workers["min_workers"] == 0
    assert workers["resources"]["GPU"] == 1 < workers["max_workers"]


def test_the_rayjob_has_a_token_no_root_and_its_results_on_the_volume():
    assert CLUSTER["authOptions"] == {"mode": "token"}
    assert all(pod["securityContext"]["runAsNonRoot"] for pod in PODS)
    claim = {"claimName": OBJECTS["PersistentVolumeClaim"]["metadata"]["name"]}
    (volume,) = [item["name"] for item in PODS[0]["volumes"] if item.get("persistentVolumeClaim") == claim]
    mounts = {mount["name"]: mount["mountPath"] for mount in PODS[0]["containers"][0]["volumeMounts"]}
    assert f"--out {mounts[volume]}/" in JOB["spec"]["entrypoint"]


def test_the_rayjobs_study_is_valid(tmp_path, capsys):
    (file := tmp_path / "study.yaml").write_text(OBJECTS["ConfigMap"]["data"]["study.yaml"])
    done = orchestrate(capsys, "sweep", file, "--dry-run")
    assert done.status == 0, done.err
