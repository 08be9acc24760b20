"""`make bench`: runs each benchmark beside its peers, and prints the ratios."""

import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from makelm.environment import limit_threads, silence_libraries

# Each is a module with `run(bench)`.
BENCHMARKS = (
    "tokenizing", "cleaning", "growth", "mlm", "clm", "sweep", "study", "generation",
    "likelihood", "time-to-loss", "ladder", "pruning", "planning", "estimates", "gpu",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--data", type=Path, help="see docs/performance.md")
    parser.add_argument("--only", choices=BENCHMARKS, nargs="+", default=BENCHMARKS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"{arguments.data} is no folder")
    silence_libraries()
    limit_threads(1)
    from perf.bench import Bench, Missing

    print(f"{platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(arguments.data, Path(folder), arguments.rounds)
            try:
                importlib.import_module(f"perf.{name}".replace("-", "_")).run(bench)
            except Missing as needed:
                print(f"{name}: not run; it needs {needed}", flush=True)


if __name__ == "__main__":
    main()
