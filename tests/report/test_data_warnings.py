"""A warning about the data stands beneath every table that rests on that data."""

import shutil

from support.gpt import tiny_gpt
from support.instructions import NI_SAMPLES, scored_ni, scored_sft, write_jsonl
from support.studies import Project, tiny_bert, tiny_glue


def test_lost_text_and_doubtful_labels_reach_the_tables(tmp_path):
    rows = [{"text": f"猫 {n}", "label": n % 3 - 1} for n in range(9)]
    own = dict.fromkeys(("train", "validation"), str(write_jsonl(tmp_path / "own.jsonl", rows)))
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the dog", "completion": "猫"}])
    for path in shutil.copytree(NI_SAMPLES, tmp_path / "ni").glob("tasks/*.json"):
        path.write_text(path.read_text().replace('"input": "', '"input": "猫 '))
    project = Project(
        tmp_path,
        datasets={"ni": {"path": "ni"}},
        pretrain={
            "bert": tiny_bert(steps=1),
            "gpt": tiny_gpt(steps=1, tokenizer={"train": "wordpiece", "vocab_size": 128}),
            "bytes": tiny_gpt(steps=1),
        },
        finetune={"own": tiny_glue(dataset=None, tasks=None, custom_tasks={"own": own})},
        evaluate={
            "sft": scored_sft(dataset=None, validation="rows.jsonl", models=["gpt"]),
            "ni": scored_ni(models=["gpt"]),
        },
    )
    project.corpus.write_text(project.corpus.read_text().replace("cat", "càfé"))
    project.run()

    def table(entry):
        return (project.workdir / "results" / f"{entry}.md").read_text()

    assert "destroys" not in table("bytes")
    for entry in ("bert", "own", "sft"):
        assert "of the corpus 'text'" in table(entry)
    assert "The label -1 is taken as a class" in table("own")
    assert "of the validation texts" in table("own")
    assert "1 become the unknown token (猫)" in table("sft")
    assert "of the scored inputs and answers" in table("ni")
