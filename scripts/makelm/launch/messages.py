"""What a run prints when it ends."""

import shlex
import sys
from pathlib import Path
from typing import Any

from makelm.launch.launch import Launch
from makelm.store.studies import results_folder
from makelm.units import counted

_MAX_FAILURES = 10
_LOG_LINES, _LOG_BYTES = 20, 8000


def show_results(workdir: Path) -> None:
    results = results_folder(workdir)
    print(f"\n{(results / 'summary.txt').read_text('utf-8')}", flush=True)
    page = ": open report.html" * (results / "report.html").exists()
    print(f"Results are in {results}{page}", file=sys.stderr, flush=True)


def show_failures(launch: Launch, num_blocked: int = 0, *, reported: bool = False) -> bool:
    """Print why steps failed, and return whether bad input was the only cause."""
    failures = launch.failures()
    by_message: dict[str, list[dict[str, Any]]] = {}
    for failure in failures:
        by_message.setdefault(failure["message"], []).append(failure)
    lines = [""]
    for message, (first, *others) in list(by_message.items())[:_MAX_FAILURES]:
        more = f" and {len(others)} more" if others else ""
        lines += [f"makelm: {message}", f"  in: {first['step']}{more}"]
        if (log := Path(first["log"])).exists():
            lines.append(f"  log: {log}")
            if first.get("show_log") and not first["bad_input"]:
                lines += [f"    | {line}" for line in log_end(log)]
    if (more_kinds := len(by_message) - _MAX_FAILURES) > 0:
        lines.append(f"And {counted(more_kinds, 'other failure')}; `makelm status` lists them.")
    if not failures:
        lines.append(f"makelm: a job was stopped or killed. Logs are in {launch.folder / 'logs'}")
    if num_blocked:
        lines.append(f"{counted(num_blocked, 'step')} could not run because an input failed.")
    lines.append("Finished steps are kept: the same command goes on from here.")
    if not reported:
        workdir = shlex.quote(str(launch.workdir))
        lines.append(f"`makelm report --workdir {workdir}` shows the results so far.")
    print("\n".join(lines), file=sys.stderr, flush=True)
    return bool(failures) and all(failure["bad_input"] for failure in failures)


def log_end(path: Path) -> list[str]:
    with path.open("rb") as handle:
        start = handle.seek(max(0, path.stat().st_size - _LOG_BYTES))
        lines = handle.read().decode(errors="replace").splitlines()
    if not start and len(lines) <= _LOG_LINES:
        return lines
    whole = (lines[1:] or lines) if start else lines
    return ["...", *whole[-_LOG_LINES:]]
