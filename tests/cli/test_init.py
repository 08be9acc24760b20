"""`makelm init` gives a study that works where it lies."""

import shutil

from support.studies import ROOT

from makelm.cli.main import main
from makelm.planning.graph import build_graph
from makelm.planning.steps import Local


def test_the_study_reads_only_its_own_folder(tmp_path):
    folder = tmp_path / "my études"
    assert main(["init", str(folder)]) == 0
    assert {path.name for path in folder.iterdir()} == {"config.yaml", "samples", ".gitignore"}
    steps = build_graph(folder / "config.yaml", folder).steps.values()
    read = [s.root for step in steps for s in step.inputs.values() if isinstance(s, Local)]
    assert read and all(root.startswith(str(folder)) for root in read)


def test_profiles_and_recipes_come_on_request_and_nothing_is_overwritten(tmp_path, caplog):
    (tmp_path / "config.yaml").write_text("mine")
    assert main(["init", str(tmp_path), "--profiles", "--recipes"]) == 0
    assert (tmp_path / "config.yaml").read_text() == "mine"
    assert f"Kept your {tmp_path / 'config.yaml'}" in caplog.text
    for name in ("profiles/local/makelm.yaml", "recipes/laptop.yaml"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()


def test_a_file_in_place_of_the_folder_is_refused(tmp_path, capsys):
    shutil.copy(ROOT / "config.yaml", tmp_path / "study")
    assert main(["init", str(tmp_path / "study")]) == 2
    assert "Choose another folder" in capsys.readouterr().err
