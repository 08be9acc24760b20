"""Writes the folder: real files, no links, and nothing that needs makelm or the workdir."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from makelm.data.tokenizers.loading import is_overruled
from makelm.data.tokenizers.prompts import open_prompts
from makelm.errors import UserError
from makelm.export.card import model_card
from makelm.export.loading import ADAPTER, TOKENIZER, auto_class_name
from makelm.export.provenance import Provenance
from makelm.files import follow_umask, read_json, write_json, write_text
from makelm.planning.content import checksum
from makelm.planning.model_checks import (
    ADAPTER_CONFIG,
    BASE_CONFIG,
    BASE_LINK,
    is_adapter,
    is_causal_lm,
    read_config,
)
from makelm.planning.model_code import trusting
from makelm.planning.model_files import LISTINGS, tokenizer_files
from makelm.planning.steps import Stored
from makelm.store.manifest import Manifest
from makelm.store.store import Store, remove

CARD = "README.md"
_ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors")


def export_model(model: Provenance, output: Path) -> None:
    store = model.results.stored.store
    if output.resolve().is_relative_to(store.root):
        raise UserError(f"{output} lies in the store. Choose a folder outside {store.root}.")
    try:
        with _filling(output) as folder:
            _check_weights(model)
            own = model.trainings[0].manifest.outputs
            names = (name.removeprefix("model/") for name in own if name.startswith("model/"))
            _write_model(model.folder, names, folder)
            write_text(folder / CARD, model_card(model, folder))
    except OSError as error:
        place, hint = error.filename or output, "Check its permissions and the free space."
        raise UserError(f"{place}: {error.strerror or error}. {hint}") from None


@contextmanager
def _filling(output: Path) -> Iterator[Path]:
    """A failed export leaves nothing. Hidden files may be there already, as in a git clone."""
    if output.is_file() or any(not path.name.startswith(".") for path in output.glob("*")):
        raise UserError(f"{output} is not an empty folder. Name a new one, or empty it.")
    is_new, staging = not output.exists(), output / ".makelm-export"
    remove(staging)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.rglob("*"):
            follow_umask(path)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == CARD):
            path.rename(output / path.name)
    finally:
        remove(staging)
        with suppress(OSError):
            if is_new:
                output.rmdir()


def _check_weights(model: Provenance) -> None:
    """The card speaks of the very weights that were scored, also those beneath an adapter."""
    stored, folder = model.results.stored, model.folder
    for training in model.trainings:
        _check_stored(stored.store, training.manifest)
        if not is_adapter(folder):
            return
        folder, source = folder / BASE_LINK, training.manifest.inputs["model"]
        if not folder.is_dir():
            origin = source.get("path") or "a step that is no longer stored"
            raise UserError(f"'{model.name}' is an adapter for {origin}. Restore that model.")
        for name, expected in source.get("files", {}).items():
            if not (folder / name).is_file() or checksum(folder / name) != expected:
                hint = "Restore it, or run the study again."
                raise UserError(f"{source['path']}/{name} has changed since the tuning. {hint}")
        if source.get("stage") == "download" and (
            download := stored.manifest(Stored("download", source["key"]))
        ):
            _check_stored(stored.store, download)


def _check_stored(store: Store, manifest: Manifest) -> None:
    step = Stored(manifest.stage, manifest.key)  # type: ignore[arg-type]
    if damage := store.damage(step, manifest, thorough=True):
        hint = "Run 'makelm verify', and then the study again."
        raise UserError(f"'{manifest.name}' is damaged: {damage}. {hint}")


def _write_model(source: Path, names: Iterable[str], target: Path) -> None:
    """LoRA is merged, and kept in `adapter/` too. Virtual tokens get their model in `base/`."""
    names = [name for name in names if not name.startswith(f"{BASE_LINK}/")]
    if not is_adapter(source):
        _copy(source, (name for name in names if not name.startswith(f"{ADAPTER}/")), target)
        if (source / ADAPTER / ADAPTER_CONFIG).is_file():
            _copy_adapter(source / ADAPTER, target / ADAPTER)
    elif read_config(source, ADAPTER_CONFIG)["peft_type"] == "LORA":
        _copy(source, set(names) - {*_ADAPTER_FILES, BASE_CONFIG}, target)
        _copy_adapter(source, target / ADAPTER)
        _merge(source, target)
    else:
        _copy(source, names, target)
        _copy_adapter(source, target)
        base = source / BASE_LINK
        files = (str(path.relative_to(base)) for path in LISTINGS["code"](base))
        _write_model(base, files, target / BASE_LINK)
    _mend_tokenizer(target)


def _copy(source: Path, names: Iterable[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def _copy_adapter(source: Path, target: Path) -> None:
    _copy(source, _ADAPTER_FILES, target)
    config = read_json(target / ADAPTER_CONFIG)
    if Path(config["base_model_name_or_path"]).is_absolute():
        write_json(target / ADAPTER_CONFIG, config | {"base_model_name_or_path": None})


def _merge(adapter: Path, target: Path) -> None:
    import transformers

    from makelm.models.folders import load_model, save_weights

    auto_class = getattr(transformers, auto_class_name(read_config(adapter)))
    with trusting([adapter]):  # Its code ran in the tuning.
        model, new = load_model(auto_class, adapter)
    if new:
        raise UserError(f"{adapter} and the model beneath it both lack the weight {min(new)}.")
    save_weights(model, model.state_dict(), target)


def _mend_tokenizer(model: Path) -> None:
    """For the faults that the results folder mends in `tokenizers/`."""
    if is_causal_lm(model):
        open_prompts(model)
    if is_overruled(model):
        names = (str(path.relative_to(model)) for path in tokenizer_files(model))
        _copy(model, (name for name in names if name != "config.json"), model / TOKENIZER)
