"""What a run prints when it ends."""

import shlex
import sys
from pathlib import Path
from typing import Any

from makelm.launch.launch import Launch
from makelm.store.published import results_folder

_MAX_FAILURES = 10
_LOG_LINES, _LOG_BYTES = 20, 8000


def show_results(workdir: Path) -> None:
    results = results_folder(workdir)
    print(f"\n{(results / 'summary.txt').read_text('utf-8')}", flush=True)
    page = ": open report.html" * (results / "report.html").exists()
    print(f"Results are in {results}{page}", file=sys.stderr, flush=True)


def show_failures(launch: Launch) -> bool:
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
    if not failures:
        lines.append(f"makelm: a job was stopped or killed. Logs are in {launch.folder / 'logs'}")
    lines.append("Finished steps are kept: the same command goes on from here.")
    workdir = shlex.quote(str(launch.workdir))
    lines.append(f"`makelm report --workdir {workdir}` shows the results so far.")
    print("\n".join(lines), file=sys.stderr, flush=True)
    return bool(failures) and all(failure["bad_input"] for failure in failures)


def log_end(path: Path) -> list[str]:
    with path.open("rb") as handle:
        handle.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return handle.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
