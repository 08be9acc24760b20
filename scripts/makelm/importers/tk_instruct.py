"""The flags of Tk-Instruct's `run_s2s.py`, with its defaults and those of `Trainer`."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from makelm.benchmarks.ni.settings import TRACKS
from makelm.importers.conversion import Conversion, Section, to_fill_in
from makelm.importers.deepspeed import carry_deepspeed
from makelm.importers.hub_names import find_model
from makelm.importers.options import Options, Value, derived
from makelm.importers.tk_instruct_reasons import CHANGING, HARMLESS, NEUTRAL
from makelm.importers.trainer_flags import carry_adam, carry_trainer, read_precision
from makelm.importers.values import count, integer, number, one_of, path, switch, text, words

_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "polynomial": "linear",
}
_TEST_INSTANCES = 100


@dataclass(frozen=True)
class Task:
    name: Value[str]
    flags: Options
    variables: Options
    processes: Value[int]
    mounts: dict[str, Value[str | None]]
    """For each mounted folder, the host's, or None for one that only the old cluster had."""
    files: dict[str, str]
    """What the task's script writes, by path."""


def carry_task(job: Conversion, task: Task) -> str:
    """Adds the task's entry, and returns its section."""
    flags, name = task.flags, task.name.value
    trains = flags.get_or("--do_train", switch, False)
    predicts = flags.get_or("--do_predict", switch, False)
    if not (trains.value or predicts.value):
        raise job.file.error("the task has neither --do_train nor --do_predict.", task.name)
    stage = "finetune" if trains.value else "evaluate"
    entry = job.study.at(stage, name)
    entry.put("benchmark", "ni", task.name, *(flag for flag in (trains, predicts) if flag.given))
    _carry_data(job, task, entry)
    host = _on_host(task, old := flags.require("--model_name_or_path", path))
    wanted = "the model's folder, or hf://namespace/name"
    model = find_model(job, host, wanted) if host else to_fill_in(wanted, old)
    if model.value.startswith("hf://") and (revision := flags.get("--model_revision", text)):
        model = derived(f"{model.value}@{revision.value}", model, revision)
    entry.put("models", [model.value], model)
    _carry_prompts(job, flags, entry, trains=trains.value)

    scoring = job.profile.at("resources", f"evaluate.{name}")
    scoring.put("micro_batch_size", flags.get_or("--per_device_eval_batch_size", count, 8))
    if trains.value:
        _carry_training(job, task, entry, job.profile.at("resources", f"finetune.{name}"))
    else:
        idle = Section.scratch()
        _carry_training(Conversion(job.file, job.tool), task, idle, idle)
        idle.withdraw("Without --do_train nothing is trained.")
        entry.put("precision", read_precision(flags))
    _carry_tracking(job, task)
    for flag in flags:
        neutral = NEUTRAL.get(flag.name.lstrip("-"))
        if not flag.targets and [word.lower() for word in flag.raw] == [neutral]:
            flag.leave("At this value it does what makelm does.")
    flags.leave(HARMLESS)
    flags.leave(CHANGING, matters=True)
    return stage


def _on_host(task: Task, old: Value[str]) -> Value[str] | None:
    """The task's path as the host has it, unless it lay in one of Beaker's datasets."""
    for target, source in sorted(task.mounts.items(), reverse=True):
        if PurePosixPath(old.value).is_relative_to(target):
            if source.value is None:
                return None
            inner = PurePosixPath(old.value).relative_to(target)
            return derived(str(source.value / inner), old, source)
    return old


def _carry_data(job: Conversion, task: Task, entry: Section) -> None:
    tasks, splits = task.flags.require("--task_dir", path), task.flags.require("--data_dir", path)
    tasks_path, splits_path = PurePosixPath(tasks.value), PurePosixPath(splits.value)
    wanted = "the folder that holds Natural Instructions' tasks/ and splits/"
    host = _on_host(task, tasks)
    if host and PurePosixPath(host.value).name == "tasks" and job.find(host.value):
        root = job.path(derived(str(PurePosixPath(host.value).parent), host), wanted, ("/tasks",))
    else:
        root = to_fill_in(wanted, tasks)
    datasets = job.study.root.get("datasets", {})
    same = (name for name, dataset in datasets.items() if dataset["path"] == root.value)
    name = next(same, None) or job.new_name("datasets", "ni")
    job.study.at("datasets", name).put("path", root)
    entry.put("dataset", name)
    track = "xlingual" if "xlingual" in splits_path.name else "default"
    entry.put("track", track, splits)
    if splits_path not in (tasks_path.parent / "splits" / known for known in TRACKS):
        wanted = "the folder with train_tasks.txt and test_tasks.txt"
        host = _on_host(task, splits)
        entry.put("splits", job.path(host, wanted) if host else to_fill_in(wanted, splits))
    if track == "xlingual":
        job.differs("ROUGE uses the cross-lingual track's tokens. The trainer used English ones.")


def _carry_prompts(job: Conversion, flags: Options, entry: Section, *, trains: bool) -> None:
    encoding = entry.at("encoding")
    encoding.put("add_task_name", flags.get_or("--add_task_name", switch, False))
    encoding.put("add_task_definition", flags.get_or("--add_task_definition", switch, True))
    encoding.put("num_pos_examples", flags.get_or("--num_pos_examples", integer, 0))
    encoding.put("num_neg_examples", flags.get_or("--num_neg_examples", integer, 0))
    encoding.put("add_explanation", flags.get_or("--add_explanation", switch, False))
    mix = flags.get_or("--tk_instruct", switch, False)
    if trains or not mix.value:
        encoding.put("tk_instruct", mix)
    mix.leave("The mix is for training. Scored prompts follow the other flags.", matters=True)
    if trains and mix.value:
        job.differs("Only training draws from the mix of encodings. Tk-Instruct's scoring did too.")
    entry.put("max_source_length", flags.get_or("--max_source_length", count, 1024))
    entry.put("max_target_length", target := flags.get_or("--max_target_length", count, 128))
    longest = flags.get("--generation_max_length", count) or target
    # That length counts the decoder's start token.
    entry.put("max_new_tokens", max(1, longest.value - 1), longest)
    scored = _cap(flags, "--max_num_instances_per_eval_task", 500)
    entry.put("max_eval_instances_per_task", scored)
    if (scored.value or _TEST_INSTANCES) < _TEST_INSTANCES:
        job.differs("A cap under 100 draws other test instances than Tk-Instruct drew.")


def _cap(flags: Options, name: str, default: int) -> Value[int | None]:
    cap = flags.get_or(name, integer, default)
    return derived(cap.value if cap.value >= 0 else None, cap)


def _carry_training(job: Conversion, task: Task, entry: Section, resources: Section) -> None:
    flags = task.flags
    entry.put("method", "all_weights")
    entry.put("max_instances_per_task", _cap(flags, "--max_num_instances_per_task", -1))
    micro = flags.get_or("--per_device_train_batch_size --per_gpu_train_batch_size", count, 8)
    carry_trainer(flags, entry, micro=micro, processes=task.processes, epochs=3.0)
    entry.put("eval_interval", flags.get("--eval_steps", count))
    resources.put("micro_batch_size", micro)
    resources.put("activation_checkpointing", flags.get("--gradient_checkpointing", switch))
    if config := flags.get("--deepspeed", path):
        is_inline = config.value.lstrip().startswith("{")
        written = config.value if is_inline else task.files.get(config.value)
        named = derived("--deepspeed", config) if is_inline else config
        if clipping := carry_deepspeed(job, named, resources, written):
            clipping.leave("`Trainer` demands that it equals --max_grad_norm.")

    optim = flags.get_or("--optim", text, "adamw")
    adafactor = flags.get("--adafactor", switch)
    if optim.value == "adafactor" or (adafactor and adafactor.value):
        entry.put("optimizer.kind", "adafactor", optim, adafactor)
    elif optim.value == "sgd":
        entry.put("optimizer.kind", "sgd", optim)
    else:
        is_adamw = optim.value.startswith("adamw") and "bit" not in optim.value
        carry_adam(flags, entry.at("optimizer"), "--adam_epsilon", optim if is_adamw else None)
    _carry_schedule(flags, entry.at("schedule"))


def _carry_schedule(flags: Options, schedule: Section) -> None:
    kind = flags.get_or("--lr_scheduler_type", one_of(*_SCHEDULES), "linear")
    schedule.put("kind", _SCHEDULES[kind.value], kind)
    if kind.value == "polynomial":
        schedule.put("min_learning_rate", 1e-7, kind)
    steps, ratio = flags.get_or("--warmup_steps", integer, 0), flags.get("--warmup_ratio", number)
    if kind.value == "constant" and (steps.value or ratio):
        schedule.put("warmup_steps", 0)
        flags.leave({"--warmup_*": "`Trainer`'s constant schedule ignores it, and has no warmup."})
    elif ratio and not steps.value:
        schedule.put("warmup_fraction", ratio, steps)
    else:
        schedule.put("warmup_steps", steps)
        flags.leave({"--warmup_ratio": "--warmup_steps overrides it."})


def _carry_tracking(job: Conversion, task: Task) -> None:
    """A study has one `tracking`, so the first task that names a tracker sets it up."""
    trackers = task.flags.get("--report_to", words)
    named = set(trackers.value) if trackers else set()
    tracking, before = job.study.at("tracking"), set(job.study.root.get("tracking", ()))
    if named & {"tensorboard", "all"}:
        tracking.put("tensorboard", True, trackers)
    disabled = task.variables.get("WANDB_DISABLED", switch)
    mode = task.variables.get_or("WANDB_MODE", text, "online")
    is_off = (disabled and disabled.value) or mode.value == "disabled"
    if named & {"wandb", "all"} and not is_off and "wandb" not in before:
        project = task.variables.get_or("WANDB_PROJECT", text, "huggingface")
        tracking.put("wandb.project", project, trackers)
        tracking.put("wandb.entity", task.variables.get("WANDB_ENTITY", text))
        tracking.put("wandb.group", task.flags.get("--run_name", text))
        tracking.put("wandb.mode", "online" if mode.value == "online" else "offline", mode)
