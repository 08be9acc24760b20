"""What a benchmark is given: real input, a scratch folder and the number of rounds."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from makelm.data.corpus.python_docs import python_documents
from makelm.data.corpus.reader import Corpus
from makelm.planning.corpus_files import list_corpus_files


class Missing(Exception):
    """What a benchmark needs and this machine or the data folder lacks."""


@dataclass(frozen=True)
class Bench:
    data: Path | None
    folder: Path
    rounds: int

    def corpus(self, megabytes: int = 12) -> Path:
        """Up to so much text, which doesn't repeat, as JSONL with the field `text`."""
        path, size = self.folder / f"text-{megabytes}.jsonl", 0
        if not path.exists():
            with path.open("w", encoding="utf-8") as file:
                for text in self._documents():
                    size += file.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
                    if size >= megabytes * 1e6:
                        break
        return path

    def need(self, name: str) -> Path:
        """A folder within the data folder."""
        if not self.data or not (self.data / name).is_dir():
            raise Missing(f"a DATA folder that has {name}/")
        return (self.data / name).resolve()

    def write_study(self, name: str, study: dict[str, Any]) -> Path:
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump(study, sort_keys=False))
        return path

    def _documents(self) -> Iterator[str]:
        if not self.data:
            yield from python_documents()
            return
        corpora = self.data / "corpora"
        files = list_corpus_files(corpora if corpora.is_dir() else self.data)
        yield from Corpus(files, {}).documents()


def python(*arguments: object, env: dict[str, str] | None = None) -> str:
    """Run this interpreter, and return what it printed."""
    return run_command([sys.executable, *map(str, arguments)], env=env).stdout


def run_command(
    command: list[str], folder: Path | None = None, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """A command that fails ends the benchmarks, with the end of its messages."""
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return done
