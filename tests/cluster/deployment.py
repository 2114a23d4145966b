"""The files under docker/, as Docker would read them, and the programs that check them."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
TOOLS = CHECKOUT / ".venv" / "tools"
DOCKERFILE = CHECKOUT / "docker" / "Dockerfile"
SECRETS = {"POSTGRES_PASSWORD": "p@ss:w/ord#?%41 &'\"ü", "RAY_AUTH_TOKEN": "5e" * 32}


def find(name):
    folders = [TOOLS / "bin", *Path("/usr/lib/postgresql").glob("*/bin"), os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def tool(name):
    assert find(name), f"{name} is missing. Run tests/cluster/install-validators.sh"
    return find(name)


def compose_config(variables):
    """With these variables alone, and without the docker/.env of whoever runs the tests."""
    options = ["--file", CHECKOUT / "docker/compose.yaml", "--env-file", os.devnull, "--profile", "*"]
    command = [tool("docker-compose"), *options, "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def services():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def instructions(name):
    """The arguments of each of the Dockerfile's instructions of that name."""
    return re.findall(rf"^{name} (.*)", DOCKERFILE.read_text().replace("\\\n", ""), re.MULTILINE)


def image_environment():
    return dict(pair.split("=", 1) for line in instructions("ENV") for pair in shlex.split(line))


def environment_of(service):
    """What the service's container would be given, less the paths inside the image."""
    merged = image_environment() | service["environment"]
    return {name: value for name, value in merged.items() if not value.startswith("/")}
