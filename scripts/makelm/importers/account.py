"""Says what became of every setting of a job file, as Markdown that also reads well as text."""

from collections import defaultdict
from collections.abc import Iterable

from makelm.config.document import find_placeholders
from makelm.importers.conversion import Conversion
from makelm.importers.options import Option, dotted
from makelm.importers.secrets import SECRET, is_secret

_UNKNOWN = "makelm doesn't know this setting. Check its spelling, and what it did."


def summary(job: Conversion) -> str:
    """What the user has to act on, or should know."""
    left: dict[bool, list[tuple[Option, str]]] = {True: [], False: []}
    for option in _in_order(job):
        if option.targets:
            continue
        if option.reason:
            left[option.matters].append((option, option.reason))
        elif option.raw in (None, ""):
            left[False].append((option, "It is empty."))
        elif is_secret(option.name):
            left[False].append((option, SECRET))
        else:
            left[True].append((option, _UNKNOWN))
    placeholders = find_placeholders(job.study.root)
    return _sections(
        {
            "To fill in, in config.yaml": [f"`{dotted(at)}`: {due}" for at, due in placeholders],
            "Found on this machine": [f"`{path}`" for path in dict.fromkeys(job.found)],
            "Not carried, and may change results": _by_reason(left[True]),
            "Different from the original": job.differences,
            "Not carried, with no effect on results": _by_reason(left[False]),
        }
    )


def full_account(job: Conversion) -> str:
    carried = [
        f"{_named(option)}: {_targets(option)}" for option in _in_order(job) if option.targets
    ]
    defaults = {
        option.name: f"`{option.name}` = {option.raw}: {_targets(option)}"
        for section in (job.study, job.profile)
        for origins in section.origins.values()
        for option in origins
        if option.line is None
    }
    rest = _sections({"Carried": carried, "The tool's defaults, filled in": [*defaults.values()]})
    return f"# Imported from {job.file.path.name}\n\nRead as {job.tool}.\n\n{summary(job)}\n{rest}"


def _in_order(job: Conversion) -> list[Option]:
    return sorted(job.file.options, key=lambda option: option.line or 0)


def _named(option: Option) -> str:
    return f"`{option.name}` (line {option.line})"


def _targets(option: Option) -> str:
    return ", ".join(f"`{target}`" for target in dict.fromkeys(option.targets))


def _by_reason(left: Iterable[tuple[Option, str]]) -> list[str]:
    names = defaultdict(list)
    for option, reason in left:
        names[reason].append(_named(option))
    return [f"{', '.join(dict.fromkeys(names[reason]))}: {reason}" for reason in names]


def _sections(items: dict[str, list[str]]) -> str:
    return "\n".join(
        f"## {title}\n\n" + "".join(f"- {line}\n" for line in lines)
        for title, lines in items.items()
        if lines
    )
