"""This very version of the package, as a wheel.

It is packed from the files that are running. No index has them, and an installation from a wheel or a git URL
leaves no project to build from.
"""

import base64
import hashlib
import io
import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import orchestrator
from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.study.reader import bundled

NAME = "orchestrate"
REQUIREMENTS = "requirements.txt"
# These decide a study's numbers, or the formats that come back. The rest may suit the machine's own Python.
PINNED = ("ray[default]", "torch", "torchvision", "timm", "optuna", "mlflow")
CLOUD_CLIENTS = {"local": [], "aws": ["boto3"], "gcp": ["google-api-python-client", "cryptography"]}
WHEEL = "Wheel-Version: 1.0\nGenerator: orchestrate\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class Package:
    version: str
    wheel: bytes
    requirements: list[str]

    @property
    def wheel_name(self) -> str:
        return f"{NAME}-{self.version}-py3-none-any.whl"

    @property
    def key(self) -> str:
        return key_of(hashlib.sha256(self.wheel).hexdigest(), self.requirements)

    def write(self, folder: Path) -> None:
        folder.mkdir()
        (folder / self.wheel_name).write_bytes(self.wheel)
        (folder / REQUIREMENTS).write_text("".join(f"{line}\n" for line in self.requirements))


def this_package(provider: str) -> Package:
    try:
        installed = metadata.distribution(NAME)
    except metadata.PackageNotFoundError:
        raise UserError(
            "orchestrate is not installed in this environment. Run pip install . first."
        ) from None
    # A local label, as in torch's 2.14.1+cpu, names a build for this machine.
    pins = [f"{name}=={metadata.version(name.partition('[')[0]).partition('+')[0]}" for name in PINNED]
    return Package(installed.version, _wheel(installed), pins + CLOUD_CLIENTS[provider])


def _wheel(installed: metadata.Distribution) -> bytes:
    root, info = Path(orchestrator.__file__).parent, f"{NAME}-{installed.version}.dist-info"
    files = {file.relative_to(root).as_posix(): file for file in root.rglob("*") if file.is_file()}
    files |= {f"searchspaces/{file.name}": file for file in bundled().values()}
    members = {
        f"{root.name}/{name}": file.read_bytes()
        for name, file in sorted(files.items())
        if not any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
    }
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        members[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    members[f"{info}/WHEEL"] = WHEEL.encode()
    record = "".join(f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in members.items())
    members[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # With no date, equal files give equal bytes.
    return packed.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
