"""`makelm init`: a starter study, with its samples, and on request the profiles and recipes."""

import argparse
import logging
import os
import shlex
from pathlib import Path

from makelm.arguments import Commands
from makelm.assets import assets_folder
from makelm.errors import UserError
from makelm.files import atomic

log = logging.getLogger(__name__)

_ON_REQUEST = ("profiles", "recipes")
_IGNORED = (
    "/store/", "/launches/", "/retired/", "/cache/", "/tracking/", "/results/", "/results-*/",
    "/.snakemake/", "*.sif",
)  # fmt: skip


def register(commands: Commands) -> None:
    parser = commands.add_parser("init", help="start a study, with sample data")
    parser.add_argument(
        "folder",
        nargs="?",
        type=lambda text: Path(text).expanduser(),
        default=".",
        metavar="DIR",
        help="where to put it (default: the current folder); no file there is overwritten",
    )
    for name in _ON_REQUEST:
        parser.add_argument(f"--{name}", action="store_true", help=f"copy the {name} too, to edit")
    parser.set_defaults(handle=init)


def init(arguments: argparse.Namespace) -> None:
    folder: Path = arguments.folder
    wanted, written = [name for name in _ON_REQUEST if getattr(arguments, name)], 0
    for name, content in _starter_files(["samples", *wanted]).items():
        path = folder / name
        try:
            if not os.path.lexists(path):
                with atomic(path) as temporary:
                    temporary.write_bytes(content)
                written += 1
                if os.access(assets_folder() / name, os.X_OK):
                    path.chmod(0o755)
            elif not path.is_file() or path.read_bytes() != content:
                log.info("Kept your %s.", path)
        except OSError as error:
            raise UserError(
                f"{path} can't be written: {error.strerror}. Choose another folder."
            ) from None
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    log.info("Wrote %d files. The study is config.yaml. Next: %smakelm run", written, enter)
    if not wanted:
        log.info("For studies on real data add --recipes; for a GPU or a cluster, --profiles.")


def _starter_files(folders: list[str]) -> dict[Path, bytes]:
    assets = assets_folder()
    paths = [assets / "config.yaml"]
    paths += sorted(path for name in folders for path in (assets / name).rglob("*"))
    files = {
        path.relative_to(assets): path.read_bytes()
        for path in paths
        if path.is_file() and "__pycache__" not in path.parts
    }
    return files | {Path(".gitignore"): "".join(f"{line}\n" for line in _IGNORED).encode()}
