"""`make bench`: runs each benchmark and prints its ratios."""

import argparse
import importlib
import tempfile
from pathlib import Path

from makelm.environment import limit_threads, silence_libraries

BENCHMARKS = ("mlm",)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--data", type=Path, help="a corpus (default: Python's documentation)")
    parser.add_argument("--only", choices=BENCHMARKS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    silence_libraries()
    limit_threads(arguments.threads)
    for name in [arguments.only] if arguments.only else BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            importlib.import_module(f"benchmarks.{name}").run(arguments, Path(folder))


if __name__ == "__main__":
    main()
