"""A wrapped command behaves the same under real podman and real Apptainer."""

import hashlib
import json
import os
import signal
import subprocess

import pytest

from makelm.errors import UserError
from makelm.launch.containers.images import this_machine
from makelm.launch.containers.runtime import PACKAGE, PYTHON, Container, wrap
from makelm.launch.containers.store import prepare


@pytest.fixture(params=["podman", "apptainer"])
def container(request, podman_image, sif):
    image = podman_image if request.param == "podman" else str(sif)
    return Container(runtime=request.param, image=image)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "my work" / "home").mkdir(parents=True)
    return tmp_path / "my work"


@pytest.fixture
def python(container, cache, work):
    def argv(code, **options):
        image = prepare(container, cache)
        return wrap(
            container, image, [PYTHON, "-c", code], folder=work, home=work / "home", **options
        )

    return argv


def output(argv):
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_the_image_has_cpu_torch_and_runs_this_makelm(python):
    code = (
        "import deepspeed, makelm.errors, pathlib, torch, transformers\n"
        "print(torch.version.cuda, len(pathlib.Path(makelm.errors.__file__).read_bytes()))"
    )
    size = (PACKAGE / "errors.py").stat().st_size
    assert output(python(code)).splitlines()[-1] == f"None {size}"


def test_no_wheel_or_secret_stays_in_the_image(python):
    code = "import glob; print(glob.glob('/run/wheels/*') + glob.glob('/run/secrets/*'))"
    assert output(python(code)) == "[]"


def test_the_hosts_packages_stay_out(python, work, monkeypatch):
    places = [work, work / "path", work / "home/.local/lib/python3.11/site-packages"]
    for place in places:
        place.mkdir(parents=True, exist_ok=True)
        (place / "intruder.py").touch()
    code = "from importlib.util import find_spec as f; print(f('intruder'), f('pytest'))"
    argv = python(code)
    for name in ("PYTHONPATH", "APPTAINERENV_PYTHONPATH"):
        monkeypatch.setenv(name, str(work / "path"))
    monkeypatch.setenv("PYTHONHOME", str(work))
    assert output(argv) == "None None"


def test_files_belong_to_the_user(python, work, container, cache, monkeypatch):
    prepare(container, cache)
    work.chmod(0o777)
    user = 0
    if container.runtime == "podman":
        # As with Docker, the engine is root and the user is not.
        user = 4321
        monkeypatch.setattr(os, "getuid", lambda: user)
    monkeypatch.setenv("USER", "someone")
    output(python("import getpass; open('made', 'w').write(getpass.getuser())"))
    assert (work / "made").stat().st_uid == user
    assert (work / "made").read_text()


def test_data_and_source_are_read_only_whatever_their_names(python, tmp_path):
    data = tmp_path / 'data, "v1":final'
    data.mkdir()
    (data / "text").write_text("words")
    (tmp_path / "link").symlink_to(data)
    code = (
        f"import makelm, os; print(open({str(tmp_path / 'link/text')!r}).read(),"
        f" os.access({str(data)!r}, os.W_OK), os.access(makelm.__file__, os.W_OK))"
    )
    assert output(python(code, read_only=[tmp_path / "link"])) == "words False False"


def test_variables_arrive_as_they_are_when_the_command_starts(python, work, monkeypatch):
    awkward = "a,b=c \"d\" 'e' $HOME $(true) `true` \\"
    names = ["FIXED", "MY_KEY", "CUDA_VISIBLE_DEVICES", "HOME", "UNRELATED"]
    code = f"import json, os; print(json.dumps([os.environ.get(name) for name in {names}]))"
    argv = python(code, env={"FIXED": awkward}, inherit=["MY_*"])
    for name, value in {"MY_KEY": awkward, "CUDA_VISIBLE_DEVICES": "2,3", "UNRELATED": "1"}.items():
        monkeypatch.setenv(name, value)
    assert json.loads(output(argv)) == [awkward, awkward, "2,3", str(work / "home"), None]


def test_an_empty_device_list_stays_empty(python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert output(python("import os; print([os.environ['CUDA_VISIBLE_DEVICES']])")) == "['']"


def test_the_exit_code_comes_back(python):
    assert subprocess.run(python("raise SystemExit(75)")).returncode == 75


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGXCPU])
def test_signals_reach_the_step(python, number):
    code = (
        f"import signal, sys, time; signal.signal({int(number)}, lambda *_: sys.exit(42))\n"
        "print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen(python(code), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait() == 42


def test_the_digest_is_the_images(container, cache):
    image = prepare(container, cache)
    if container.uses_sif:
        with open(container.image, "rb") as handle:  # noqa: PTH123
            expected = hashlib.file_digest(handle, "sha256").hexdigest()
    else:
        expected = output(["podman", "images", "--quiet", "--no-trunc", container.image])
    assert image.digest == "sha256:" + expected.removeprefix("sha256:")
    assert image.machine == this_machine()


def test_an_image_that_podman_lacks_is_an_error(runtimes, cache):
    with pytest.raises(UserError, match="makelm containers"):
        prepare(Container(runtime="podman", image="makelm-never-built"), cache)
