"""Stand-in singularity, whose "image" is the tests' own Python. It builds and runs nothing else."""

# Without pathlib, these often-called programs start sooner.
# ruff: noqa: PTH113, PTH123

import os
import sys

action, *words = sys.argv[1:]
if "PJM_JOBID" not in os.environ:
    sys.exit("singularity: this image is for the compute nodes.")
if action == "build":
    assert os.path.isfile(words[-1]) and os.path.isfile("runtime.txt")
    with open(words[-2], "w") as image:
        image.write(f"#!/usr/bin/env run-singularity\n\0SIF_MAGIC\x0001\x0004\0{' '.join(words)}")
    sys.exit()
start = words.index("/opt/makelm/venv/bin/python")
assert os.path.isfile(words[start - 1])
prefix = "SINGULARITYENV_"
env = {name[len(prefix) :]: value for name, value in os.environ.items() if name.startswith(prefix)}
env["PYTHONPATH"] = os.path.abspath(f"{__file__}/../../../../scripts")  # noqa: PTH100
os.chdir(words[words.index("--pwd") + 1])
os.execve(sys.executable, [sys.executable, *words[start + 1 :]], env | {"PATH": "/usr/bin:/bin"})
