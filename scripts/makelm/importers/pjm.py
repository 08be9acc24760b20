"""The `#PJM` lines of a job script, and the PJM profile that they make."""

import re
import shlex
from typing import Any

from makelm.errors import UserError
from makelm.importers.command_line import Launch
from makelm.importers.conversion import Conversion, Section
from makelm.importers.options import JobFile, Options, Value, derived
from makelm.importers.secrets import SECRET, is_secret
from makelm.importers.values import as_duration, count, text

_LISTS = {"-L": "-L", "--rsc-list": "-L", "--mpi": "--mpi", "-x": "-x"}
_SWITCHES = ("-j", "-s", "-S", "-X", "--restart", "--norestart", "--stats", "--STATS")
_MPI = {"mpiexec", "mpirun"}


def read_directives(file: JobFile, script: str) -> Options:
    """Each option as `-g`, or as `-L:node` where it holds a list."""
    directives, in_head = Options(file), True
    for line, written in enumerate(script.split("\n"), 1):
        in_head = in_head and written.strip()[:1] in ("", "#")
        if not re.match(r"#PJM\s", written):
            continue
        try:
            words = shlex.split(written.removeprefix("#PJM"), comments=True)
        except ValueError:
            raise UserError(f"{file.path}:{line}: a quote is never closed. Close it.") from None
        for name, value in _options(words):
            if in_head:
                # Unlike other flags, PJM's differ by case.
                key = f"{name}+" if re.fullmatch("-[A-Z]", name) else name.replace(" ", ":")
                directives.add(f"#PJM {name}", line, value, key=key)
            else:
                reason = "PJM ignores its lines after the first command."
                file.add(f"#PJM {name}", line, value).leave(reason)
    return directives


def _options(words: list[str]) -> list[tuple[str, Any]]:
    options: list[tuple[str, Any]] = []
    while words:
        word = words.pop(0)
        name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if not word.startswith("-"):
            name, value = "without an option", word
        if not value and name not in _SWITCHES and words and not words[0].startswith("-"):
            value = words.pop(0)
        if name in _LISTS:
            items = (item.partition("=") for item in re.split(r",\s*(?=[\w-]+=)", value))
            options += [(f"{_LISTS[name]} {key.strip()}", given) for key, _, given in items]
        else:
            options.append((name, value or True))
    return options


def job_variables(directives: Options) -> dict[str, list[str]]:
    """What PJM sets for the script."""
    nodes, total, per_node = _allocation(directives)
    variables = {
        "PJM_NODE": nodes.value,
        "PJM_MPI_PROC": total.value,
        "PJM_PROC_BY_NODE": per_node.value if per_node else -(-total.value // nodes.value),
    }
    passed = {item.name.split()[-1]: item.raw for item in directives if " -x " in item.name}
    return {name: [str(value)] for name, value in (variables | passed).items()}


def passed_variables(job: Conversion, directives: Options) -> Options:
    """Carries the `-x` variables that PJM reads, and returns the others."""
    variables = Options(job.file)
    for option in list(directives):
        name = option.name.split()[-1]
        if " -x " not in option.name:
            continue
        if is_secret(name):
            option.leave(SECRET)
        elif name.startswith("PJM_"):
            job.profile.at("pjm", "variables").put(name, directives.get(f"-x:{name}", text))
        else:
            directives.expand(f"-x:{name}")
            variables.add(name, option.line or 1, option.raw)
    return variables


def count_processes(directives: Options, launch: Launch) -> tuple[Value[int], Value[int]]:
    """The nodes that the command uses, and its processes on each."""
    nodes, total, limit = _allocation(directives)
    under_mpi = bool(launch.programs & _MPI)
    if launch.per_node:
        per_node = launch.per_node
        used = launch.nodes or (nodes if under_mpi and not launch.total else launch.total)
        used = used or Value(1)
    elif under_mpi:
        ranks = launch.total or total
        each = max(-(-ranks.value // nodes.value), 1)
        if limit and ranks.value % nodes.value:
            each = min(limit.value, ranks.value)
        if ranks.value % each:
            message = f"{ranks.value} processes don't spread evenly over {nodes.value} nodes."
            raise directives.file.error(f"{message} Change one of the two.", ranks, nodes)
        used, per_node = derived(ranks.value // each, ranks), derived(each, ranks)
    else:
        used = per_node = Value(1)
    if used.value > nodes.value:
        message = f"the command needs {used.value} nodes, and the job asks for {nodes.value}."
        raise directives.file.error(f"{message} Change one of the two.", used, nodes)
    return (
        _agreeing(used, (nodes, used.value)),
        _agreeing(per_node, (total, used.value * per_node.value), (limit, per_node.value)),
    )


def _agreeing(value: Value[int], *asked: tuple[Value[int] | None, int]) -> Value[int]:
    for directive, used in asked:
        if directive and directive.value == used:
            value = derived(value.value, value, directive)
        elif directive:
            directive.leave(f"The training command uses {used}, and so does the profile.")
    return value


def _allocation(directives: Options) -> tuple[Value[int], Value[int], Value[int] | None]:
    nodes = directives.get_or("-L:node", _nodes, 1)
    per_node = directives.get("--mpi:max-proc-per-node", count)
    total = directives.get("--mpi:proc", count)
    return nodes, total or Value(nodes.value * (per_node.value if per_node else 1)), per_node


def _nodes(raw: Any) -> int:
    """`4`, or a shape such as `2x3x2:torus`."""
    total = 1
    for side in text(raw).partition(":")[0].split("x"):
        total *= count(side)
    return total


def _duration(raw: Any) -> str:
    """`[[H:]M:]S`. Of a range `MIN-MAX`, only the first is promised."""
    written = text(raw).partition("-")[0]
    if not re.fullmatch(r"\d{1,9}(:\d\d?){0,2}", written):
        raise ValueError(f"'{text(raw)}' is no time limit. Write it as 02:00:00")
    parts = reversed(written.split(":"))
    return as_duration(sum(int(part) * 60**place for place, part in enumerate(parts)))


def carry_directives(job: Conversion, directives: Options, resources: Section) -> None:
    """All but the counts of nodes and processes."""
    site = job.profile.at("pjm")
    site.put("rscunit", directives.get("-L:rscunit -L:ru -L:resource-unit", text))
    site.put("rscgrp", directives.get("-L:rscgrp -L:rg -L:resource-group", text))
    site.put("group", group := directives.get("-g --gname", text))
    if not group:
        job.differs("The script names no project group. Fugaku needs `pjm.group` in the profile.")
    merged = directives.get("-j", bool)
    statistics = directives.get("-S+ -s --stats", bool)
    site.put("merge_output", merged or False)
    site.put("statistics", statistics or False)
    resources.put("time", directives.get("-L:elapse", _duration))
    directives.leave(
        {
            "-N+ --name -o -e --out --err --spath": "makelm names each job and its logs.",
            "-X+": "Jobs get the profile's `env`, not the login shell's variables.",
            "-L:node --mpi:*": "makelm places the processes itself.",
        }
    )
    for option in directives:
        name = option.name.removeprefix("#PJM -L ")
        if name != option.name and not (option.targets or option.reason):
            site.at("limits").put(name, directives.get(f"-L:{name}", text))
    directives.leave({"*": "It has no setting. If you need it, add it to `pjm.args`."})
