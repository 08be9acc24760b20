"""Finds the Snakefile, profiles and recipes, in a checkout or inside an installed wheel."""

from pathlib import Path


def assets_folder() -> Path:
    package = Path(__file__).resolve().parent
    return package / "workflow" if (package / "workflow").is_dir() else package.parents[1]


def default_study() -> Path:
    own = Path("config.yaml")
    return own if own.exists() else assets_folder() / "config.yaml"
