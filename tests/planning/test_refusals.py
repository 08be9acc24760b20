"""Bad studies are refused at planning, with the line and the hint."""

import subprocess
import sys

import pytest
from support.studies import SAMPLES, Project, tiny_bert, write_corpus

from makelm.errors import UserError
from makelm.planning.graph import build_graph

STUDY = f"""\
datasets:
  text: {{path: corpus.txt}}
  glue: {{path: {SAMPLES}}}
pretrain:
  bert:
    objective: mlm
    corpus: [text]
    tokenizer: {{train: wordpiece, vocab_size: 128}}
    model: {{layers: 1, hidden_size: 16, heads: 2}}
    steps: 5
finetune:
  glue:
    benchmark: glue
    dataset: glue
    models: [bert]
    tasks: [sst2]
    grid:
      learning_rate: [1e-3, 2e-3]
"""
GRID = "learning_rate: [1e-3, 2e-3]"


def plan(folder, text):
    write_corpus(folder / "corpus.txt")
    (folder / "study.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return build_graph(folder / "study.yaml", folder / "work")


@pytest.mark.parametrize(
    ("old", "new", "line", "hint"),
    [
        ("steps: 5", "stpes: 5", 10, "Did you mean 'steps'?"),
        ("steps: 5", "steps: 5\n    seed: 1", 11, "Did you mean 'seeds'?"),
        ("pretrain:", "pretrian:", 4, "Did you mean 'pretrain'?"),
        ("objective: mlm", "objectve: mlm", 6, "Did you mean 'objective'?"),
        ("objective: mlm", "objective:", 5, "add 'objective'"),
        ("objective: mlm", "objective: mlmm", 6, "Did you mean 'mlm'?"),
        ("hidden_size", "hiden_size", 9, "Did you mean 'hidden_size'?"),
        ("vocab_size", "vocabsize", 8, "Did you mean 'vocab_size'?"),
        ("{path: corpus.txt}", "{pth: corpus.txt}", 2, "Did you mean 'path'?"),
        ("corpus.txt", "corpsu.txt", 2, "Did you mean 'corpus.txt'?"),
        ("[text]", "[txet]", 7, "Did you mean 'text'?"),
        ("[bert]", "[brt]", 15, "Did you mean 'bert'?"),
        ("[bert]", "[google-bert/bert-base-cased]", 15, "hf://google-bert/bert-base-cased"),
        ("[bert]", "[glue]", 12, "circle"),
        ("[sst2]", "[sst2, mrcp]", 16, "Did you mean 'mrpc'?"),
        ("[sst2]", "[sst2, SST-2]", 16, "listed twice"),
        ("[sst2]", "[rte]", 3, "Add RTE/train.tsv"),
        ("[sst2]", "[sst2]\n    max_length: 600", 17, "Use 512"),
        ("heads: 2", "heads: 3", 9, "Use heads: 2, or hidden_size: 15"),
        ("layers: 1", "type: robrta, layers: 1", 9, "Did you mean 'roberta'?"),
        ("{layers: 1, hidden_size: 16, heads: 2}", "larg", 9, "Did you mean 'large'?"),
        ("steps: 5", "steps: 5\n    epochs: 1", 11, "not both"),
        ("steps: 5", "steps: true", 10, "a number is expected"),
        ("steps: 5", "steps: [5, 6]", 10, "'grid' or 'matrix'"),
        ("steps: 5", "steps: 5\n    steps: 6", 11, "already set on line 10"),
        ("    steps: 5", "\tsteps: 5", 10, "not tabs"),
        ("    steps: 5\n", "", 5, "say how long to train"),
        ("steps: 5", "steps: 5\n    optimizer: lamp", 11, "Did you mean 'lamb'?"),
        ("steps: 5", "steps: 5\n    optimizer: {kind: sgd, momentum: 0.5}", 11, "no use for"),
        ("steps: 5", "steps: 5\n    optimizer: mine.py:Opt", 11, "doesn't exist"),
        ("steps: 5", "steps: 5\n    grid: {sequence_length: [32, 64]}", 11, "to 'matrix'"),
        (GRID, "learning_rat: [1e-3]", 18, "Did you mean 'learning_rate'?"),
        (GRID, "learning_rate:\n      - 1e-3\n      - -1", 20, "greater than 0"),
        (GRID, "learning_rate: [1e-3, 0.001]", 17, "are the same"),
        (GRID, "learning_rate: []", 18, "empty"),
        (GRID, "seed: [1, 2]", 18, "Use 'seeds'"),
        (GRID, f"{GRID}\n    matrix: {{learning_rate: [1, 2]}}", 18, "in one place"),
        (GRID, f"{GRID}\n    start_from: {{task: mrpc}}", 19, "set 'learning_rate' here"),
        ("  glue:\n    bench", "  bert:\n    bench", 12, "Rename the entry"),
    ],
)
def test_the_error_names_the_line_and_the_cure(tmp_path, old, new, line, hint):
    assert old in STUDY
    with pytest.raises(UserError) as caught:
        plan(tmp_path, STUDY.replace(old, new))
    assert f"study.yaml:{line}:" in str(caught.value)
    assert hint in str(caught.value)


@pytest.mark.parametrize(
    "variant",
    [
        STUDY.replace("\n", "\r\n").encode("utf-8-sig"),
        STUDY.encode("utf-16"),
        STUDY.replace("[1e-3, 2e-3]", "[0.002, 1.0E-3]"),
        STUDY.replace("[sst2]", "SST-2").replace("[bert]", "bert").replace("[text]", "text"),
        STUDY.replace("steps: 5", "steps: 5.0\n    enabled: yes\n    optimizer: AdamW"),
        STUDY.replace("steps: 5", "<<: {steps: 5}\n    checkpoint_interval: 2\n    epochs: ~"),
        STUDY.replace("heads: 2}", "heads: 2, size: large, intermediate_size: 64}"),
    ],
)
def test_other_spellings_of_a_study_have_its_keys(tmp_path, variant):
    def keys(text):
        return {key for key, step in plan(tmp_path, text).steps.items() if step.name != "tables"}

    assert keys(variant) == keys(STUDY)


def test_an_alias_bomb_is_refused(tmp_path):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(12)]
    with pytest.raises(UserError, match="aliases expanded"):
        plan(tmp_path, "\n".join(["a0: &a0 x", *lines]))


def test_run_refuses_before_any_job_with_status_2_and_no_traceback(tmp_path):
    project = Project(tmp_path, pretrain={"bert": tiny_bert(learning_rte=1)})
    done = project.makelm("run", expect=2)
    assert "Did you mean 'learning_rate'?" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (project.workdir / "launches").exists()


def test_planning_imports_nothing_heavy(tmp_path):
    plan(tmp_path, STUDY)
    script = (
        "import sys; from makelm.cli.main import main; import makelm.launch.snakemake.workflow\n"
        "assert main(['plan', 'study.yaml']) == 0\n"
        "assert not {'torch', 'transformers', 'datasets', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
