"""Calls a stage's function as the store would, without a store."""

import shutil

from makelm.store.context import StepContext


def attempt_context(root, settings, paths=None, workdir=None):
    """A context under `root` for one more attempt: its folder is emptied, its scratch kept."""
    shutil.rmtree(root / "out", ignore_errors=True)
    for name in ("out", "scratch"):
        (root / name).mkdir(parents=True, exist_ok=True)
    return StepContext(
        "step", settings, root / "out", root / "scratch", paths or {}, workdir=workdir or root
    )


def folder_bytes(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
