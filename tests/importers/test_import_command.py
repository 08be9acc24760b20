"""What holds for every format: placeholders, secrets, the account and the output folder."""

import json
import re
import shlex
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.imports import JOBS, Imported, edited, imported
from support.studies import SAMPLES, write_corpus

from makelm.cli.main import main
from makelm.errors import UserError
from makelm.importers.formats import import_file
from makelm.importers.output import write_import

NAMES = sorted(path.name for path in JOBS.iterdir())
EXAMPLES = {
    "extremebert-pipeline.yaml": ["datasets.customized-dataset.path"],
    "beaker-tk-instruct.yaml": ["datasets.ni.path"],
    "philly-optimus.json": [
        "datasets.wikipedia_train.path",
        "pretrain.optimus.model.encoder",
        "pretrain.optimus.model.decoder",
    ],
    "pjm-megatron-gpt.sh": [
        "datasets.codeparrot.megatron",
        "pretrain.gpt.tokenizer.vocab_file",
        "pretrain.gpt.tokenizer.merge_file",
    ],
    "customizer-values.yaml": ["datasets.examples.path"],
}
OURS = {
    "pipeline.yaml": ["datasets.letters.path"],
    "experiment.yaml": ["datasets.ni.path"],
    "philly.json": ["datasets.Snli_train.path", "datasets.Snli_eval.path"],
    "job.sh": [
        "datasets.ja.megatron",
        "datasets.en.megatron",
        "pretrain.gpt.tokenizer.vocab_file",
        "pretrain.gpt.tokenizer.merge_file",
    ],
    "values.yaml": ["datasets.examples.path", "finetune.private-p_tuning.models"],
}


def run_import(file, folder, *more):
    return main(["import", str(file), "--output", str(folder), *more])


@pytest.fixture(scope="module")
def fillings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fillings")
    for name in ("pair.bin", "pair.idx", "vocab.json", "merges.txt"):
        (folder / name).write_text(name)
    (folder / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    (folder / "tasks").mkdir()
    task = {"Definition": "Copy.", "Instances": [{"id": "1", "input": "a", "output": ["a"]}]}
    for number, part in enumerate(("train", "test")):
        (folder / "tasks" / f"task00{number}_copy.json").write_text(json.dumps(task))
        for track in ("default", "xlingual"):
            (folder / "splits" / track).mkdir(parents=True, exist_ok=True)
            (folder / "splits" / track / f"{part}_tasks.txt").write_text(f"task00{number}_copy\n")
    return {
        ".bin/.idx": folder / "pair",
        "vocabulary": folder / "vocab.json",
        "merges": folder / "merges.txt",
        "Natural Instructions": folder,
        "JSONL": folder / "rows.jsonl",
        "hf://": "hf://some-org/some-model",
        "": write_corpus(folder / "text" / "corpus.txt"),
    }


def assert_planned_once_filled(file, due, folder, fillings, capsys):
    assert run_import(file, folder) == 0
    capsys.readouterr()
    result = Imported(folder)
    assert result.plan() == 2
    assert re.findall(r"config.yaml:\d+: (\S+):", capsys.readouterr().err) == due
    assert result.section("To fill in").count("\n- ") == len(due)
    result.fill_in(fillings)
    assert result.plan() == 0, capsys.readouterr().err
    assert "doesn't know this setting" not in result.account
    return result


@pytest.mark.parametrize("name", NAMES)
def test_plan_names_just_the_placeholders_and_then_accepts(tmp_path, fillings, capsys, name):
    assert_planned_once_filled(JOBS / name, OURS[name], tmp_path, fillings, capsys)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_tools_own_examples(shared, tmp_path, fillings, capsys, name):
    file = shared / "examples" / name
    result = assert_planned_once_filled(file, EXAMPLES[name], tmp_path, fillings, capsys)
    live = re.sub(r"(?m)^\s*# .*", "", file.read_text())
    for flag in set(re.findall(r"--[a-zA-Z][\w-]+", live)):
        assert re.search(rf"[` ]{flag}[` ]", result.account), flag


@pytest.mark.parametrize("name", NAMES)
def test_no_secret_is_written_or_printed(tmp_path, capsys, caplog, name):
    assert "s3cr3t" in (JOBS / name).read_text()
    assert run_import(JOBS / name, tmp_path) == 0
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(written) == 4
    assert "s3cr3t" not in "".join([*written, *capsys.readouterr(), caplog.text])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("job.sh", "/old-cluster/vocab.json", "/old/$WANDB_API_KEY/vocab.json"),
        ("job.sh", "/old-cluster/vocab.json", "'https://me:s3cr3t@host.invalid/v?sig=s3cr3t'"),
        ("job.sh", "TP=2", "TP=2; wandb login s3cr3t; export MINE=s3cr3t"),
        ("job.sh", "#PJM -s", "#PJM -x MINE=s3cr3t,PJM_TOKEN=s3cr3t"),
        ("job.sh", "--bf16", "--bf16 --new-flag s3cr3t"),
        ("job.sh", "mpiexec", "mpiexec -x MINE=s3cr3t"),
        ("values.yaml", "s3cr3ts3cr3ts3cr3ts3cr3ts3cr3t00", "s3cr3t-too-short"),
        ("values.yaml", "wandb:\n  secretValue:", "wandb:"),
    ],
)
def test_secrets_in_odd_places_stay_out_too(tmp_path, capsys, name, old, new):
    status = run_import(edited(tmp_path, name, old, new), tmp_path / "out")
    assert status == (2 if "too-short" in new else 0)
    written = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert "s3cr3t" not in "".join([*written, *capsys.readouterr()])


@pytest.mark.parametrize(
    ("name", "old", "new", "listed"),
    [
        ("pipeline.yaml", "NUM_STEPS", "NUM_STPES", "`PRETRAIN.NUM_STPES` (line 3)"),
        ("experiment.yaml", "- --bf16", "- --novel", "`--novel` (line 26)"),
        (
            "experiment.yaml",
            "    result:",
            "    novel: 1\n    result:",
            "`tasks[0].novel` (line 35)",
        ),
        ("philly.json", "--fp16", "--novel 3", "`--novel` (line 5)"),
        ("philly.json", "ClusterId", "Novel", "`Novel` (line 7)"),
        ("job.sh", "--bf16", "--novel 1 2", "`--novel` (line 27)"),
        ("values.yaml", "num_nodes", "num_node", "training_options[0].num_node` (line 8)"),
    ],
)
def test_an_unknown_setting_is_listed_with_its_line(tmp_path, name, old, new, listed):
    result = imported(tmp_path, name, old, new)
    assert listed in result.section("Not carried, and may change results")


@pytest.mark.parametrize("name", NAMES)
def test_files_from_windows_give_the_same_study(tmp_path, name):
    clean = imported(tmp_path, name)
    text = (JOBS / name).read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "job without suffix").write_bytes(text.encode(encoding))
        assert run_import(tmp_path / "job without suffix", tmp_path / encoding) == 0
        other = Imported(tmp_path / encoding)
        assert (other.study, other.profile) == (clean.study, clean.profile)


def test_edited_output_is_replaced_only_when_asked(tmp_path, capsys):
    file, profile = JOBS / "pipeline.yaml", tmp_path / "profile" / "makelm.yaml"
    assert run_import(file, tmp_path) == run_import(file, tmp_path) == 0
    fresh = profile.read_text()
    profile.write_text("mine")
    (tmp_path / "config.yaml").unlink()
    assert run_import(file, tmp_path) == 2
    assert "--force" in capsys.readouterr().err
    assert profile.read_text() == "mine" and not (tmp_path / "config.yaml").exists()
    assert run_import(file, tmp_path, "--force") == 0
    assert profile.read_text() == fresh


def test_the_printed_next_step_leads_to_the_study_and_its_profile(
    tmp_path, monkeypatch, caplog, capsys
):
    assert run_import(JOBS / "philly.json", tmp_path / "my job") == 0
    _, folder, _, _, *words = shlex.split(caplog.text.partition("Next: ")[2])
    monkeypatch.chdir(folder)
    assert main(words) == 2
    assert "replace each FILL_IN" in capsys.readouterr().err


def test_the_job_file_itself_is_never_replaced(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(text := (JOBS / "pipeline.yaml").read_text())
    assert run_import(file, tmp_path, "--force") == 2
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.yaml", "", "its format is unknown"),
        ("study.yaml", f"datasets: {{glue: {{path: {SAMPLES}}}}}\npretrain: {{}}", "is unknown"),
        ("slurm.sh", "#!/bin/bash\n#SBATCH -N 1", "no #PJM lines"),
        ("schema.json", '{"$schema": "", "properties": {}}', "this is a schema"),
        ("broken.json", '{"MinGPUs": 1,\n}', "not valid JSON"),
        ("list.yaml", "- 1", "key: value"),
        ("tasks.yaml", "tasks: [sst2]", "a list of groups"),
    ],
)
def test_other_files_are_refused_and_nothing_is_written(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    assert run_import(tmp_path / name, tmp_path / "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("title", ["1e3", "007", "null", "yes: no # ü", "😀"])
def test_text_stays_the_same_text(tmp_path, title):
    result = imported(tmp_path, "philly.json", '"small latent"', json.dumps(title))
    assert result.study["report"]["title"] == title


ODD = ["", "~", "0", "-1", "1e99", "x", "[]", "[[1], x]", "{a: 1}", "'", "$X", "é/..", "--a"]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(NAMES), st.integers(0, 10**6), st.sampled_from(ODD))
def test_any_odd_value_is_imported_or_refused(tmp_path_factory, name, place, odd):
    text = (JOBS / name).read_text()
    words = list(re.finditer(r"[\w./-]+", text))
    word = words[place % len(words)]
    folder = tmp_path_factory.mktemp("odd")
    (folder / name).write_text(text[: word.start()] + odd + text[word.end() :])
    with suppress(UserError):
        write_import(import_file(folder / name), folder, force=False)
        assert Imported(folder).study["datasets"]
