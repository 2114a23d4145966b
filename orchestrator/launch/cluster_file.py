"""A file for Ray's cluster launcher, read and checked without contacting anyone."""

import copy
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonschema import ValidationError
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML, YAMLError

from orchestrator.errors import UserError, did_you_mean

PLACEHOLDER = "FILL_IN"
PROVIDERS = ("local", "aws", "gcp")
START_COMMANDS = ("head_start_ray_commands", "worker_start_ray_commands")
# These become parts of paths and of SSH's arguments.
PLAIN_NAME = re.compile(r"\w[\w.@-]*", re.ASCII)


@dataclass(frozen=True)
class ClusterFile:
    file: Path
    config: dict[str, Any]

    @property
    def name(self) -> str:
        return self.config["cluster_name"]

    @property
    def provider(self) -> dict[str, Any]:
        return self.config["provider"]

    @property
    def is_own(self) -> bool:
        """Whether the machines are the user's own, and not rented."""
        return self.provider["type"] == "local"

    def __str__(self) -> str:
        if self.is_own:
            workers = ", ".join(self.provider["worker_ips"]) or "none"
            return f"{self.name} (head {self.provider['head_ip']}; workers {workers})"
        where = f"{self.provider['type']}, {self.provider['region']}"
        return f"{self.name} ({where}; a head and up to {self.config['max_workers']} workers)"


def read_cluster_file(file: Path) -> ClusterFile:
    try:
        config = _load(file)
        _check_filled(config)
        _check_supported(config)
        _check_schema(config)
        _resolve_paths(config, file.parent)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    return ClusterFile(file, config)


def _load(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(json.dumps(YAML(typ="safe", pure=True).load(file.read_bytes()), default=str))
    except OSError as error:
        raise UserError(f"{error.strerror}. Give a filled-in copy of a file in cluster/.") from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).splitlines()[0]
        raise UserError(f"not valid YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}") from None
    if not isinstance(config, dict) or not isinstance(config.get("provider"), dict):
        raise UserError("it has no 'provider', so it is no cluster file. That comes first, then the study.")
    return config


def _texts(value: Any, place: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, f"{place}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, place)
    elif isinstance(value, str):
        yield place, value


def _check_filled(config: dict[str, Any]) -> None:
    if unfilled := dict.fromkeys(place for place, text in _texts(config) if PLACEHOLDER in text):
        raise UserError(
            f"replace {PLACEHOLDER} in {', '.join(unfilled)}. The top of the file says what goes there."
        )


def _check_supported(config: dict[str, Any]) -> None:
    provider = config["provider"]
    if (kind := provider.get("type")) not in PROVIDERS:
        raise UserError(f"provider.type cannot be '{kind}'. {did_you_mean(kind, PROVIDERS)}")
    if config.get("docker"):
        raise UserError("launch installs into a virtual environment, not a container. Remove 'docker'.")
    if config.get("auth_mode", "token") != "token":
        raise UserError("without Ray's token, whoever reaches the cluster can run code. Remove 'auth_mode'.")
    for key in START_COMMANDS:
        if not config.get(key):
            raise UserError(
                f"'{key}' is missing, and Ray's defaults open more ports than a study needs. "
                "Copy it from a file in cluster/."
            )
    auth = config["auth"] if isinstance(config.get("auth"), dict) else {}
    names = [("cluster_name", config.get("cluster_name")), ("auth.ssh_user", auth.get("ssh_user"))]
    if kind == "local":
        if not isinstance(provider.get("worker_ips"), list):
            raise UserError("provider.worker_ips must be a list, such as [10.0.0.2, 10.0.0.3] or [].")
        machines = [provider.get("head_ip"), *provider["worker_ips"]]
        names += [("provider.head_ip", machines[0]), *(("provider.worker_ips", ip) for ip in machines[1:])]
        if len(set(map(str, machines))) < len(machines):
            raise UserError("a machine is listed twice. The head trains too, so it is not among worker_ips.")
    else:
        names += [("provider.region", provider.get("region"))]
        if not isinstance(config.get("max_workers"), int):
            raise UserError("set 'max_workers' to the most machines that you will pay for at once.")
        if "ssh_private_key" in auth:
            raise UserError("rented machines get a key of their own. Remove 'auth.ssh_private_key'.")
        if any(place.endswith(".UserData") for place, _ in _texts(config)):
            raise UserError("'UserData' carries the cluster's SSH key. Move yours to 'setup_commands'.")
    for place, name in names:
        if not isinstance(name, str) or not PLAIN_NAME.fullmatch(name):
            problem = "is missing" if name is None else f"cannot be {name!r}"
            raise UserError(f"{place} {problem}. Give a name of letters, digits, dots and dashes.")


def _check_schema(config: dict[str, Any]) -> None:
    if config["provider"]["type"] == "local" and (
        extra := {"available_node_types", "head_node", "worker_nodes"} & set(config)
    ):
        raise UserError(f"'{min(extra)}' is for rented machines. Remove it.")
    logging.getLogger(prepare_config.__module__).setLevel(logging.WARNING)  # It tells of each default.
    try:
        validate_config(prepare_config(copy.deepcopy(config)))
    except ValidationError as error:
        place = ".".join(map(str, error.absolute_path)) or "the top level"
        raise UserError(f"Ray's schema refuses {place}: {error.message}") from None
    except (ValueError, TypeError, AttributeError, KeyError) as error:  # Ray merges before it validates.
        raise UserError(f"Ray refuses it ({error}). Compare it with the files in cluster/.") from None


def _resolve_paths(config: dict[str, Any], folder: Path) -> None:
    """Make paths absolute, from the file's folder. Links are resolved, since Ray would copy them dangling."""

    def existing(place: str, path: str) -> str:
        if not (found := (folder / Path(path).expanduser()).resolve()).exists():
            raise UserError(f"{place}: there is nothing at {found}. Correct the path.")
        return str(found)

    mounts = config.get("file_mounts", {})
    config["file_mounts"] = {there: existing("file_mounts", here) for there, here in mounts.items()}
    if key := config["auth"].get("ssh_private_key"):
        config["auth"]["ssh_private_key"] = existing("auth.ssh_private_key", key)
