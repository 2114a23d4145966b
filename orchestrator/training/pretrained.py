"""Pretrained weights as a local file. The driver fetches them, so that workers need no network."""

import shutil
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

from orchestrator.cache import cached, is_cached
from orchestrator.hashing import key_of
from orchestrator.terminal import say
from orchestrator.training.model_info import ModelInfo

HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def fetch(model: str, info: ModelInfo) -> str:
    """Weights that are already here are used without asking any server."""
    if not info.hub_id:
        return _from_url(model, str(info.url))
    for name in HUB_FILES:
        if isinstance(found := huggingface_hub.try_to_load_from_cache(info.hub_id, name), str):
            return found
    say(f"Downloading the pretrained weights of {model} ...")
    try:  # The download itself would retry for half a minute before it says so.
        with suppress(HfHubHTTPError):
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(info.hub_id, HUB_FILES[0]))
    except Exception as error:  # Its HTTP library has errors of its own.
        raise ConnectionError("huggingface.co is out of reach") from error
    with suppress(RemoteEntryNotFoundError):
        return huggingface_hub.hf_hub_download(info.hub_id, HUB_FILES[0])
    return huggingface_hub.hf_hub_download(info.hub_id, HUB_FILES[1])


def _from_url(model: str, url: str) -> str:
    def download(path: Path) -> None:
        say(f"Downloading the pretrained weights of {model} from {url} ...")
        # Torch's own downloader would wait for ever, and takes half a file for a whole one.
        with urlopen(url, timeout=60) as reply, path.open("wb") as file:
            shutil.copyfileobj(reply, file)
            if reply.length:
                raise ConnectionError("the download was cut short")

    name = key_of(url) + Path(url).suffix
    if huggingface_hub.constants.HF_HUB_OFFLINE and not is_cached("weights", name):
        raise ConnectionError("HF_HUB_OFFLINE is set")
    return str(cached("weights", name, download))
