"""Finds the Snakefile, profiles and recipes, in a checkout or inside an installed wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def assets_folder() -> Path:
    return _PACKAGE / "workflow" if (_PACKAGE / "workflow").is_dir() else _PACKAGE.parents[1]


def is_in_package(path: Path) -> bool:
    return path.resolve().is_relative_to(_PACKAGE)


def default_study() -> Path:
    own = Path("config.yaml")
    return own if own.exists() else assets_folder() / "config.yaml"
