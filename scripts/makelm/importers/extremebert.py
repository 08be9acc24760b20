"""ExtremeBERT's pipeline YAML, laid over `recipes/extremebert.yaml`, which holds its constants."""

from pathlib import PurePosixPath
from typing import Any

from makelm.assets import assets_folder
from makelm.config.document import Document, read_document
from makelm.importers.conversion import STORE, Conversion, Section, to_fill_in
from makelm.importers.hub_names import find_model, put_hub_dataset
from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.values import count, integer, number, one_of, switch, text, words

SECTIONS = ("SYSTEM", "TOKENIZER", "DATASET", "PRETRAIN", "FINETUNE", "RESULT_COLLECTION", "WANDB")

_OPTIMIZERS = {
    "adamw": "adamw",
    "vanilla-sgd": "sgd",
    "sgd": "sgd",
    "sgd-momentum": "sgd_momentum",
    "lamb": "lamb",
    "adafactor": "adafactor",
    "adam": "adamw",
}
_MICRO_BATCH_SIZE = 8
_REASONS = {
    "DATASET.ENABLED": "makelm prepares a corpus only when the store lacks it.",
    "DATASET.ID PRETRAIN.ID": "makelm tells datasets and runs apart by content and settings.",
    "DATASET.*_DIR": STORE,
    "WANDB.API_KEY": (
        "A secret. For Weights & Biases, add `tracking: {wandb: true}` and set WANDB_API_KEY."
    ),
}


def import_extremebert(file: JobFile, document: Document) -> Conversion:
    job = Conversion(file, "ExtremeBERT's pipeline file")
    options = Options.of(file, document)
    recipe = read_document(assets_folder() / "recipes" / "extremebert.yaml").data
    pretrains = options.get_or("PRETRAIN.ENABLED", switch, True)
    finetunes = options.get_or("FINETUNE.ENABLED", switch, True)
    if not (pretrains.value or finetunes.value):
        message = "both are off, which leaves no study. `makelm tokenize` prepares data alone."
        raise file.error(message, pretrains, finetunes)

    bert = job.study.at("pretrain", "bert")
    bert.put("enabled", pretrains)
    bert.fill(recipe["pretrain"]["bert"])
    bert.put("corpus", _carry_corpora(job, options, in_use=pretrains.value))
    name = options.get_or("TOKENIZER.NAME_OR_PATH", text, "bert-large-uncased")
    tokenizer = find_model(job, name, "the tokenizer's folder or hub name")
    bert.put("tokenizer", tokenizer.value.removeprefix("hf://") if pretrains.value else name, name)
    bert.put("steps", options.get_or("PRETRAIN.NUM_STEPS", count, 23000))
    bert.put("learning_rate", options.get_or("PRETRAIN.LEARNING_RATE", number, 1e-3))
    _carry_optimizer(job, options, bert)

    job.study.at("datasets").put("glue", recipe["datasets"]["glue"])
    glue = job.study.at("finetune", "glue")
    glue.put("enabled", finetunes)
    glue.fill(recipe["finetune"]["glue"])
    glue.put("submission", options.get_or("RESULT_COLLECTION.ENABLED", switch, True))
    if not pretrains.value:
        wanted = "the model to tune: a folder that `transformers` loads, or hf://namespace/name"
        glue.put("models", [to_fill_in(wanted).value])

    _carry_system(job, options)
    options.leave(_REASONS)
    job.differs("Rows are packed and masks drawn anew: docs/pretraining.md has the details.")
    return job


def _carry_corpora(job: Conversion, options: Options, *, in_use: bool) -> Value[list[str]]:
    names = []
    hub = options.get("DATASET.HUGGINGFACE_DATASETS", _pairs) or Value([])
    for pair in hub.value:
        names.append(job.new_name("datasets", PurePosixPath(pair[0]).name))
        put_hub_dataset(job, job.study.at("datasets", names[-1]), derived(pair, hub))
    own = options.get("DATASET.CUSTOMIZED_DATASETS", words) or Value([])
    for folder in own.value or [""] * (not names):
        names.append(job.new_name("datasets", PurePosixPath(folder).name or "corpus"))
        path = job.path(derived(folder, own), "a folder of text files")
        # Nothing reads the corpus of an entry that is off, so nothing is asked for.
        job.study.at("datasets", names[-1]).put("path", path if in_use else folder or ".", own)
    if own.value:
        job.differs("Subfolders of a corpus are read too, and its lines are joined with a space.")
    return derived(names, hub, own)


def _pairs(raw: Any) -> list[tuple[str, str]]:
    if not isinstance(raw, list) or not all(
        isinstance(pair, list) and len(pair) in (1, 2) for pair in raw
    ):
        raise ValueError("write each dataset as a line '- [name, subset]'")
    return [(text(name), "".join(text(part) for part in rest if part)) for name, *rest in raw]


def _carry_optimizer(job: Conversion, options: Options, bert: Section) -> None:
    name = options.get_or("PRETRAIN.OPTIMIZER", one_of(*_OPTIMIZERS), "adamw")
    kind = _OPTIMIZERS[name.value]
    if kind not in ("adamw", "lamb"):
        bert.put("optimizer", {})
    bert.put("optimizer.kind", kind, name)
    if name.value == "adam":
        job.differs("Adam becomes AdamW, whose weight decay is decoupled from the gradient.")


def _carry_system(job: Conversion, options: Options) -> None:
    gpus = options.get_or("SYSTEM.NUM_GPUS", count, 4)
    groups = options.get("FINETUNE.MULTIPROCESS_GPU_LIST", _groups)
    cards = list(range(min(gpus.value, 1024)))
    for card in {card for group in (groups.value if groups else []) for card in group} - {*cards}:
        message = f"there is no GPU {card}: with NUM_GPUS {gpus.value}, use 0 to {cards[-1]}."
        raise job.file.error(message, groups)
    listed = [card for group in (groups.value if groups else []) for card in group]
    if groups and len(listed) == len(set(listed)):
        # Pretraining needs the cards that fine-tuning had no group for.
        others = [card for card in cards if card not in listed]
        job.profile.put("gpu_groups", groups.value + [others] * bool(others), groups, gpus)
    else:
        job.profile.put("gpu_groups", [cards], gpus)
    if groups and sorted(listed) != cards:
        job.differs("Fine-tuning may use every GPU, and no two trials share one.")
    resources = job.profile.at("resources")
    memory = options.get_or("SYSTEM.MAX_MEMORY_IN_GB", number, 16.0)
    resources.put("preprocess.memory", f"{memory.value:g}GB", memory)
    resources.put("pretrain.gpus", gpus)
    resources.put("pretrain.micro_batch_size", _MICRO_BATCH_SIZE)
    resources.put("finetune.gpus", derived(min(map(len, groups.value)), groups) if groups else gpus)


def _groups(raw: Any) -> list[list[int]]:
    if not isinstance(raw, list) or not all(isinstance(group, list) and group for group in raw):
        raise ValueError("write each group of GPUs as a line '- [0, 1]'")
    return [[integer(card) for card in group] for group in raw]
