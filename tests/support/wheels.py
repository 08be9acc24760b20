"""Tiny wheels that stand in for torch's, which weigh gigabytes."""

import zipfile


def write_wheel(folder, name, version, files=None, requires=(), tag="py3-none-any"):
    """`tag` is the one inside the wheel, which `pip check` reads."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    files = {
        **(files or {}),
        f"{stem}.dist-info/METADATA": "\n".join(metadata) + "\n",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in [*files, record])
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, content in files.items():
            wheel.writestr(member, content)
    return path


def write_torch(folder, version, cuda):
    """A CUDA build needs NCCL, whose builds for CUDA 12 and 13 install the same file."""
    requires = []
    if cuda:
        requires = [f"nvidia-nccl-cu{cuda[:2]}"]
        write_wheel(folder, requires[0], "2", {"nvidia/nccl.py": f"cuda = {cuda!r}"})
    files = {"torch/__init__.py": "from . import version", "torch/version.py": f"cuda = {cuda!r}"}
    return write_wheel(folder, "torch", version, files, requires)
