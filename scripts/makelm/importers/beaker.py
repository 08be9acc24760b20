"""A Beaker experiment whose tasks run Tk-Instruct's `run_s2s.py`."""

from pathlib import PurePosixPath
from typing import Any

from makelm.config.document import Address, Document
from makelm.config.settings import parse_megabytes, parse_seconds
from makelm.importers.command_line import Launch, Word
from makelm.importers.conversion import IMAGE, STORE, Conversion, Section
from makelm.importers.job_script import read_training_command
from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.secrets import SECRET
from makelm.importers.shell import Script
from makelm.importers.tk_instruct import Task, carry_task
from makelm.importers.values import as_duration, count, integer, number, text
from makelm.importers.variables import carry_variables

KEYS = ("tasks",)

_PLACING = "It tells Beaker where and when to run the task."
_REASONS = {
    "image.*": IMAGE,
    "result.*": STORE,
    "context.* constraints.* hostNetworking leaderSelection propagate* synchronized* "
    "resources.* replicas": _PLACING,
}


def import_beaker(file: JobFile, document: Document) -> Conversion:
    job = Conversion(file, "a Beaker spec for Tk-Instruct")
    options = Options.of(file, document, without=("tasks",))
    if not (tasks := _groups(document, ("tasks",))):
        raise document.error(("tasks",), "the experiment has no task. Add one.")
    for address in tasks:
        _carry_task(job, document, address)
    job.study.put("report.title", options.get("description", text))
    options.leave({"version": "It is the version of Beaker's format.", "budget retry.*": _PLACING})
    return job


def _at(document: Document, address: Address) -> Any:
    value: Any = document.data
    for part in address:
        value = value.get(part) if isinstance(value, dict) else value[part]
    return value


def _groups(document: Document, address: Address) -> list[Address]:
    """The addresses of a list's items, each a group of settings."""
    items = _at(document, address) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise document.error(address, "expected a list of groups of settings, each after '- '.")
    return [(*address, index) for index in range(len(items))]


def _carry_task(job: Conversion, document: Document, address: Address) -> None:
    options = Options.of(job.file, document, address)
    for key in ("command", "arguments", "envVars", "datasets"):
        options.expand(key)
    variables = _variables(job.file, document, address)
    script = Script(job.file.path)
    script.scope.variables = {item.name: [str(item.raw)] for item in variables if item.raw}
    words = _command(document, address)
    if len(words) == 1:
        script.read(words[0].text, words[0].line)
    else:
        script.run(words)
    command = read_training_command(job.file, script, "run_s2s.py", variables)

    wish = options.get_or("name", text, "instruct")
    name = derived(job.new_name("finetune", wish.value), wish)
    nodes, per_node = _count_processes(job, options, variables, command.launch)
    mounts = _mounts(job.file, document, address)
    processes = derived(nodes.value * max(1, per_node.value), nodes, per_node)
    stage = carry_task(job, Task(name, command.flags, variables, processes, mounts, script.files))
    resources = job.profile.at("resources", f"{stage}.{name.value}")
    resources.put("gpus", per_node)
    if nodes.value > 1:
        job.base_profile = "slurm"
        resources.put("nodes", nodes)
    elif not per_node.value and len(document.data["tasks"]) == 1:
        job.base_profile = "local"
    _carry_limits(options, resources, max(1, per_node.value))
    carry_variables(job, variables, resources)
    options.leave(_REASONS)


def _command(document: Document, task: Address) -> list[Word]:
    words = []
    for address in ((*task, "command"), (*task, "arguments")):
        given = _at(document, address)
        if isinstance(given, list):
            lines = (document.lines[(*address, index)] for index in range(len(given)))
            words += [Word(str(word), line) for word, line in zip(given, lines, strict=True)]
        elif given is not None:
            words.append(Word(str(given), document.lines[address]))
    return words


def _variables(file: JobFile, document: Document, task: Address) -> Options:
    variables = Options(file)
    if isinstance(by_name := _at(document, (*task, "envVars")), dict):
        for name, value in by_name.items():
            variables.add(name, document.lines[(*task, "envVars", name)], value)
        return variables
    for address in _groups(document, (*task, "envVars")):
        item = _at(document, address)
        if not isinstance(name := item.get("name"), str) or not name.isidentifier():
            raise document.error(address, "a variable needs a 'name' of letters, digits and _.")
        value = item.get("value")
        written = str(value).lower() if isinstance(value, bool) else value
        variable = variables.add(name, document.lines[address], written)
        if "secret" in item:
            variable.raw = None
            variable.leave(SECRET)
    return variables


def _mounts(file: JobFile, document: Document, task: Address) -> dict[str, Value[str | None]]:
    """For each folder in the container, the host's folder, or None for one of Beaker's datasets."""
    mounts: dict[str, Value[str | None]] = {}
    for address in _groups(document, (*task, "datasets")):
        mount = Options.of(file, document, address)
        target, host = mount.require("mountPath", text), mount.get("source.hostPath", text)
        inner = mount.get("subPath", text) or Value("")
        folder = str(PurePosixPath(host.value, inner.value)) if host else None
        mounts[target.value] = derived(folder, target, host, inner)
        mount.leave({"*": "It mounts data in Beaker's container. The study names its own paths."})
    return mounts


def _count_processes(
    job: Conversion, options: Options, variables: Options, launch: Launch
) -> tuple[Value[int], Value[int]]:
    """The nodes, and the GPUs in use on each. Without a launcher `Trainer` uses all it sees."""
    gpus = options.get_or("resources.gpuCount", integer, 0)
    visible = variables.get("CUDA_VISIBLE_DEVICES", lambda raw: len(text(raw).split(",")))
    used = launch.per_node or launch.total or visible or gpus
    if gpus.given and used.value > gpus.value:
        message = f"the command needs {used.value} GPUs, and the task asks for {gpus.value}."
        raise job.file.error(f"{message} Change one of the two.", used, gpus)
    gpus.leave(f"The command uses {used.value} of them, and so does the profile.")
    replicas = options.get("replicas", count)
    nodes = launch.nodes or Value(1)
    if replicas and replicas.value == nodes.value:
        nodes = derived(nodes.value, nodes, replicas)
    elif replicas:
        replicas.leave("The command joins no such number of replicas into one run.")
    return nodes, derived(used.value, used, gpus if gpus.value == used.value else None)


def _carry_limits(options: Options, resources: Section, processes: int) -> None:
    if cores := options.get("resources.cpuCount", lambda raw: int(number(raw))):
        resources.put("threads", max(1, cores.value // processes), cores)
    if memory := options.get("resources.memory", lambda raw: parse_megabytes(text(raw))):
        resources.put("memory", f"{memory.value}MB", memory)
    if timeout := options.get("timeout", lambda raw: parse_seconds(text(raw))):
        resources.put("timeout", as_duration(timeout.value), timeout)
