"""Downloads a model from NVIDIA's NGC registry, through NVIDIA's own SDK."""

import os
from pathlib import Path
from typing import Any

from makelm.data.download.hub_model import model_files
from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.store.lock_file import pinned
from makelm.store.store import remove

_OTHER_FORMATS = {
    "*.nemo": "a NeMo archive",
    "*.distcp": "a NeMo or Megatron distributed checkpoint",
    "model_config.yaml": "a NeMo checkpoint",
    "*.engine": "a TensorRT engine",
    "*.plan": "a TensorRT engine",
    "*.onnx": "an ONNX model",
    "*.gguf": "a GGUF model",
    "*.ckpt*": "a training checkpoint of another framework",
}


def download_model(context: StepContext) -> dict[str, Any]:
    name, version = context.settings["model"], context.settings["version"]
    try:
        from ngcsdk import Client
    except ImportError:
        hint = "In its checkout, run: .venv/bin/pip install -e '.[ngc]'"
        raise UserError(f"ngc://{name} needs makelm's extra 'ngc'. {hint}") from None
    key, destination = os.environ.get("NGC_API_KEY"), context.scratch / "ngc"
    remove(destination)
    destination.mkdir()
    try:
        client = Client()
        if key:
            # An older kind of key doesn't say whose it is. Public models are under 'nvidia'.
            org = name.partition("/")[0]
            is_known = key.startswith("nvapi-") or org == "nvidia"
            client.configure(api_key=key, org_name=None if is_known else org)
        models = client.registry.model
        version = version or pinned(
            context.workdir, f"ngc:{name}", lambda: models.info(name).model.latestVersionIdStr
        )
        transfer = models.download_version(f"{name}:{version}", destination=str(destination))
    except Exception as error:  # The SDK's errors have no common base.
        reason = str(error).replace(key, "***") if key else str(error)
        raise UserError(
            f"ngc://{name} can't be fetched ({type(error).__name__}: {reason}). Check its name and "
            "version, and that NGC_API_KEY holds a key with access to it."
        ) from None
    if str(transfer.status).lower() != "completed":
        raise UserError(f"the download of ngc://{name} ended as '{transfer.status}'. Run again.")
    folder = _model_folder(f"ngc://{name}:{version}", destination)
    listing = [path.name for path in folder.iterdir() if path.is_file()]
    for file in model_files(f"ngc://{name}", listing, lambda file: folder / file):
        (folder / file).replace(context.folder / file)
    return {"model": name, "version": version}


def _model_folder(title: str, root: Path) -> Path:
    folders = [
        config.parent
        for config in root.rglob("config.json")
        if any(config.parent.glob("*.safetensors")) or any(config.parent.glob("pytorch_model*.bin"))
    ]
    if len(folders) == 1:
        return folders[0]
    if folders:
        raise UserError(f"{title} holds {len(folders)} models. Name one's folder under {root}.")
    formats = (kind for pattern, kind in _OTHER_FORMATS.items() if any(root.rglob(pattern)))
    raise UserError(
        f"{title} is {next(formats, 'in an unknown format')}, which transformers can't load. "
        f"Convert it to a Hugging Face folder, and name that. The download is in {root}."
    )
