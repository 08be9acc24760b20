"""NeMo Customizer's Helm values: a catalogue of models, each with its ways to be tuned."""

import math
from dataclasses import dataclass

from makelm.config.document import Address, Document, is_placeholder
from makelm.config.tracking import SIGNALS
from makelm.importers.conversion import Conversion, Section, to_fill_in
from makelm.importers.customizer_values import check_values
from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.secrets import without_credentials
from makelm.importers.values import as_duration, count, switch, text

KEYS = ("customizerConfig",)

_MODELS = ("customizerConfig", "models")
_BATCH_SIZE = 8
# A job's defaults in the releases that have p-tuning, and those of the NeMo trainer beneath.
_JOB = {
    "epochs": 1,
    "learning_rate": 1e-4,
    "weight_decay": 0.01,
    "clip_grad_norm": 1.0,
    "optimizer": {"kind": "adamw", "betas": [0.9, 0.98]},
    "schedule": {"kind": "cosine", "warmup_steps": 50},
    "early_stopping": {"patience": 10, "min_delta": 0.001},
}
_METHODS = {"lora": {"rank": 32, "alpha": 32, "dropout": 0.1}, "p_tuning": {"virtual_tokens": 50}}


@dataclass(frozen=True)
class _Way:
    method: Value[str]
    options: Options


def import_customizer(file: JobFile, document: Document) -> Conversion:
    check_values(document)
    job = Conversion(file, "NeMo Customizer's values")
    options = Options.of(file, document, without=_MODELS)
    wanted = "a JSONL file of examples, or a folder with training/ and validation/"
    job.study.put("datasets.examples.path", to_fill_in(wanted))
    for name in document.data["customizerConfig"]["models"]:
        _carry_model(job, document, (*_MODELS, name))
    if timeout := options.get("customizerConfig.training.training_timeout", count):
        job.profile.put("resources.finetune.timeout", as_duration(timeout.value), timeout)
    _carry_telemetry(job, options)
    options.leave(
        {"wandb.*": "A secret. For Weights & Biases, add `tracking.wandb` and set WANDB_API_KEY."}
    )
    for option in options:
        if not (option.reason or option.name.startswith(("customizerConfig.", "wandb"))):
            option.leave("It deploys the service, and makelm has none.")
    job.differs(
        "The values describe no job, so the study tunes every model in every listed way, with a "
        "job's default hyperparameters. Remove what you don't need."
    )
    return job


def _carry_model(job: Conversion, document: Document, address: Address) -> None:
    name = str(address[-1])
    model = Options.of(job.file, document, address, without=("training_options",))
    source = _source(job, model, name)
    ways: dict[str, _Way] = {}
    for index in range(len(document.data["customizerConfig"]["models"][name]["training_options"])):
        options = Options.of(job.file, document, (*address, "training_options", index))
        way = _Way(options.require("finetuning_type", text), options)
        if ways.setdefault(way.method.value, way) is not way:
            options.leave({"*": "An earlier option has the same method, and so the same result."})
    # The catalogue knows a model by its name in the study, so that must be final and its own.
    catalogue = job.profile.root.get("catalogue", {})
    if is_placeholder(source.value) or source.value in catalogue:
        for method, way in ways.items():
            entry = job.new_name("finetune", f"{name}-{method}")
            one_pass = _carry_way(job, model, way, job.profile.at("resources", f"finetune.{entry}"))
            _add_entry(job, entry, model, source, [way], one_pass)
    else:
        listed = job.profile.at("catalogue", source.value)
        passes = [_carry_way(job, model, way, listed.at(method)) for method, way in ways.items()]
        entry = job.new_name("finetune", name)
        _add_entry(job, entry, model, source, [*ways.values()], math.lcm(*passes))


def _source(job: Conversion, model: Options, name: str) -> Value[str]:
    folder, uri = model.get_or("model_path", str, ""), model.get("model_uri", str)
    if not uri:
        return job.path(folder, f"the folder of {name} in `transformers` format, or its hf:// name")
    folder.leave("makelm downloads model_uri into its store.")
    if uri.value.startswith("hf://"):
        job.differs("hf:// means the Hugging Face hub. For NeMo's Data Store, set HF_ENDPOINT.")
    else:
        job.differs("An ngc:// model must be in `transformers` format: .nemo files don't load.")
    return uri


def _carry_way(job: Conversion, model: Options, way: _Way, resources: Section) -> int:
    """Returns the examples in one pass of all its processes."""
    gpus = way.options.require("num_gpus", count)
    nodes = way.options.get_or("num_nodes", count, 1)
    tensor = way.options.get_or("tensor_parallel_size", count, 1)
    micro = way.options.get("micro_batch_size", count) or model.get_or("micro_batch_size", count, 1)
    resources.put("gpus", gpus)
    resources.put("nodes", nodes)
    if nodes.value > 1:
        job.base_profile = "slurm"
    if way.method.value != "all_weights" and tensor.value > 1:
        tensor.leave("makelm divides a model only for all_weights. Try `engine: zero3`.")
        tensor = Value(1)
    resources.put("tensor_parallel_size", tensor)
    resources.put("micro_batch_size", micro)
    return micro.value * gpus.value * nodes.value // tensor.value


def _add_entry(
    job: Conversion, name: str, model: Options, source: Value[str], ways: list[_Way], one_pass: int
) -> None:
    entry = job.study.at("finetune", name)
    entry.put("enabled", model.get("enabled", switch))
    entry.put("benchmark", "sft", *(way.options.require("training_type", text) for way in ways))
    entry.put("dataset", "examples")
    entry.put("models", [source.value], source)
    length = model.require("max_seq_length", count)
    pack = model.get("sequence_packing.pack_size", count)
    if pack and pack.value < length.value:
        job.differs(f"{name}: `max_length` is the pack's size, since an example must fit a pack.")
        length = derived(pack.value, length, pack)
    entry.put("max_length", length)
    entry.put("pack_size", pack)
    batch = -(-_BATCH_SIZE // one_pass) * one_pass
    entry.put("batch_size", batch)
    if batch != _BATCH_SIZE:
        job.differs(
            f"{name}: `batch_size` is {batch}, as {_BATCH_SIZE} won't divide among its GPUs."
        )
    entry.fill(_JOB)
    methods = [way.method.value for way in ways]
    entry.fill({method: _METHODS[method] for method in methods if method in _METHODS})
    if len(ways) == 1:
        entry.put("method", ways[0].method)
    else:
        entry.put("matrix.method", methods, *(way.method for way in ways))


def _carry_telemetry(job: Conversion, options: Options) -> None:
    prefix = "customizerConfig.openTelemetry"
    enabled = options.get_or(f"{prefix}.enabled", switch, True)
    exporters = {signal: options.get(f"{prefix}.{signal}Exporter", text) for signal in SIGNALS}
    if not (enabled.value and any(exporters.values())):
        options.leave({f"{prefix}.*": "Telemetry is off, or has no exporter: nothing is sent."})
        return
    telemetry = job.study.at("tracking", "opentelemetry")
    for signal, exporter in exporters.items():
        telemetry.put(signal, exporter, enabled)
    if given := options.get(f"{prefix}.exporterOtlpEndpoint", str):
        url = given.value if "://" in given.value else f"http://{given.value}"
        telemetry.put("endpoint", without_credentials(url), given)
        if without_credentials(url) != url:
            job.differs("The endpoint's credentials are left out. Set OTEL_EXPORTER_OTLP_HEADERS.")
