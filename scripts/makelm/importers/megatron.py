"""A PJM script that runs Megatron's `pretrain_gpt.py`, with DeepSpeedFugaku's defaults."""

import re
from pathlib import PurePosixPath

from makelm.importers import pjm
from makelm.importers.conversion import Conversion, Section, to_fill_in
from makelm.importers.deepspeed import carry_deepspeed
from makelm.importers.job_script import read_training_command
from makelm.importers.megatron_reasons import CHANGING, EXPERTS, HARMLESS
from makelm.importers.megatron_training import carry_model, carry_training
from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.shell import Script
from makelm.importers.shell_expansion import Scope
from makelm.importers.values import (
    count,
    integer,
    number,
    one_of,
    path,
    switch,
    text,
    unknown_parts,
    words,
)
from makelm.importers.variables import carry_variables

_DEFAULT_SPLIT: list[float] = [969, 30, 1]
_SMALL_HOLDOUT = 0.001


def import_megatron(file: JobFile, written: str) -> Conversion:
    job = Conversion(file, "a PJM script for Megatron", base_profile="fugaku")
    directives = pjm.read_directives(file, written)
    script = Script(file.path, Scope(pjm.job_variables(directives)))
    script.read(written)
    variables = pjm.passed_variables(job, directives)
    command = read_training_command(file, script, "pretrain_gpt.py", variables)
    flags = command.flags

    resources = job.profile.at("resources", "pretrain")
    nodes, per_node = pjm.count_processes(directives, command.launch)
    resources.put("nodes", nodes)
    resources.put("ranks_per_node", per_node)
    batch = _carry_parallelism(job, flags, resources, nodes, per_node)
    clipping = _carry_engine(job, flags, resources, script)
    pjm.carry_directives(job, directives, resources)
    carry_variables(job, variables, resources)
    _share_the_cores(job, resources, per_node)

    entry = job.study.at("pretrain", "gpt")
    entry.put("objective", "clm")
    _carry_data(job, flags, entry)
    carry_model(flags, entry)
    carry_training(flags, entry, batch, clipping)
    _carry_checkpoints(flags)
    _carry_tracking(job, flags)
    if (experts := flags.get("--num-experts", words)) and experts.value == ["1"]:
        flags.leave({EXPERTS: "With one expert the model is dense, as makelm's is."})
    flags.leave(HARMLESS)
    flags.leave(CHANGING, matters=True)
    return job


def _carry_parallelism(
    job: Conversion, flags: Options, resources: Section, nodes: Value[int], per_node: Value[int]
) -> Value[int]:
    """Returns the global batch size."""
    tensor = flags.get_or("--tensor-model-parallel-size", count, 1)
    pipeline = flags.get_or("--pipeline-model-parallel-size", count, 1)
    processes, group = nodes.value * per_node.value, tensor.value * pipeline.value
    if processes % group:
        message = f"{processes} processes don't divide into models of {group}. Change the sizes."
        raise job.file.error(message, tensor, pipeline)
    micro = flags.require("--micro-batch-size", count)
    one_pass = micro.value * processes // group
    batch = flags.get_or("--global-batch-size", count, one_pass)
    if batch.value % one_pass:
        message = f"one pass of all processes takes {one_pass} samples. Use a multiple of that."
        raise job.file.error(message, batch)
    backend = flags.get_or("--distributed-backend", one_of("nccl", "gloo", "mpi"), "nccl")
    no_cuda = flags.get("--no-cuda", switch)
    on_gpus = backend.value == "nccl" and not (no_cuda and no_cuda.value)
    resources.put("gpus", per_node.value * on_gpus, backend, no_cuda)
    if on_gpus:
        job.profile.put("container.image", "containers/makelm-cuda.sif")
    resources.put("micro_batch_size", micro)
    resources.put("tensor_parallel_size", tensor)
    resources.put("pipeline_parallel_size", pipeline)
    names = "--checkpoint-activations --recompute-activations --deepspeed-activation-checkpointing"
    for name in names.split():
        resources.put("activation_checkpointing", flags.get(name, switch))
    return batch


def _carry_engine(
    job: Conversion, flags: Options, resources: Section, script: Script
) -> Value[float] | None:
    """Returns DeepSpeed's limit on gradients, which then is the one that counts."""
    resources.put("engine", "ddp", flags.get("--DDP-impl", one_of("local", "torch")))
    config = flags.get("--deepspeed_config", path)
    if not (deepspeed := flags.get("--deepspeed", switch)):
        flags.leave({"--deepspeed_config --zero-stage": "It has no effect without --deepspeed."})
        return None
    sizes = ("--tensor-model-parallel-size", "--pipeline-model-parallel-size")
    is_split = any(flags.get_or(name, count, 1).value > 1 for name in sizes)
    stage = flags.get("--zero-stage", integer)
    engine = Section.scratch() if is_split else resources
    clipping = None
    if config and not (stage and config.value not in script.files and not job.find(config.value)):
        clipping = carry_deepspeed(job, config, engine, script.files.get(config.value))
        flags.leave({"--zero-stage": "The DeepSpeed file's stage counts."})
    elif stage:
        engine.put("engine", f"zero{stage.value}" if stage.value else "ddp", stage)
        reason = "The file is not on this machine. Check that it agrees with the flags."
        flags.leave({"--deepspeed_config": reason}, matters=True)
    if is_split:
        engine.withdraw("makelm doesn't combine ZeRO with tensor or pipeline parallelism.")
    deepspeed.leave("makelm uses DeepSpeed for its ZeRO engines alone.")
    return clipping


def _share_the_cores(job: Conversion, resources: Section, per_node: Value[int]) -> None:
    """Without OMP_NUM_THREADS, the processes divide the node."""
    if (*resources.address, "threads") not in resources.origins:
        cores = job.base_settings()["resources"]["default"]["threads"]
        resources.put("threads", max(1, cores // per_node.value))


def _carry_data(job: Conversion, flags: Options, entry: Section) -> None:
    given = flags.get("--data-path", words) or Value([""])
    prefixes, weights = given.value, None
    if len(prefixes) > 1 and re.fullmatch(r"[\d.eE+-]+", prefixes[0]):
        if len(prefixes) % 2:
            raise job.file.error("give one prefix, or a weight before each prefix.", given)
        weighted = flags.require("--data-path", lambda raw: [*map(number, words(raw)[::2])])
        prefixes, weights = prefixes[1::2], weighted
    names = []
    for prefix in prefixes:
        stem = "" if unknown_parts(PurePosixPath(prefix).name) else PurePosixPath(prefix).name
        names.append(job.new_name("datasets", re.sub(r"_[a-z]+_document$", "", stem) or "corpus"))
        wanted = "the prefix of a .bin/.idx pair"
        pair = job.path(derived(prefix, given), wanted, (".bin", ".idx"))
        job.study.at("datasets", names[-1]).put("megatron", pair)
    entry.put("corpus", names, given)
    entry.put("corpus_weights", weights)

    split = flags.get_or("--split", _split, _DEFAULT_SPLIT)
    if split.value[1:] and split.value[1]:
        entry.put("split", split)
    else:
        entry.put("holdout_fraction", _SMALL_HOLDOUT)
        reason = f"makelm always validates, so {_SMALL_HOLDOUT:.1%} of the documents are held out."
        split.leave(reason, matters=True)

    kind = flags.get_or("--tokenizer-type", text, "GPT2BPETokenizer")
    vocabulary = flags.get("--vocab-file --tokenizer-model", path)
    if kind.value != "GPT2BPETokenizer":
        wanted = f"a folder or hub name with the {kind.value} tokenizer that made the data"
        entry.put("tokenizer", to_fill_in(wanted, vocabulary), kind)
        return
    for field, old, wanted in (
        ("vocab_file", vocabulary, "the tokenizer's vocabulary in JSON"),
        ("merge_file", flags.get("--merge-file", path), "the tokenizer's merges"),
    ):
        file = job.path(old, wanted) if old else to_fill_in(wanted)
        entry.put(f"tokenizer.{field}", file, kind if kind.given else None)


def _split(raw: object) -> list[float]:
    weights = [number(part) for part in re.split(r"[,/]", "".join(map(text, words(raw))))]
    return [int(weight) if weight.is_integer() else weight for weight in weights]


def _carry_checkpoints(flags: Options) -> None:
    save, load = flags.get("--save", path), flags.get("--load", path)
    same = save and load and PurePosixPath(save.value) == PurePosixPath(load.value)
    finetunes = flags.get("--finetune", switch)
    if load and (finetunes or not same):
        load.leave(
            "The study trains from scratch: Megatron's checkpoints don't load. To go on from "
            "one, convert it to a `transformers` folder and name that as `model.checkpoint`.",
            matters=True,
        )


def _carry_tracking(job: Conversion, flags: Options) -> None:
    tracking = job.study.at("tracking")
    if folder := flags.get("--tensorboard-dir", path):
        is_portable = not (folder.value.startswith(("/", "~")) or unknown_parts(folder.value))
        tracking.put("tensorboard", folder if is_portable else derived(True, folder))
    tracking.put("wandb.project", flags.get("--wandb-project", text))
    tracking.put("wandb.entity", flags.get("--wandb-entity", text))
    if name := flags.get("--wandb-name --wandb-exp-name", path):
        tracking.put("wandb.group", "gpt" if unknown_parts(name.value) else name.value, name)
