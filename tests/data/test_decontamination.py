"""Dropping what overlaps a study's benchmarks, and finding the documents that `lm` scores."""

import pytest
from support.corpora import documents_of
from support.gpt import tiny_gpt, tiny_lm
from support.instructions import DATASETS, scored_ni, scored_sft
from support.studies import SAMPLES, Project, tiny_bert, tiny_glue

from makelm.errors import UserError
from makelm.planning.cleaning import CLEANED_READING
from makelm.store.execute import Executor

PAGES = [" ".join(f"{letter}{n}" for n in range(30)) for letter in "abc"]
SENTENCE = (SAMPLES / "MRPC/dev.tsv").read_text().splitlines()[1].split("\t")[3]


def words_of_page(page, count):
    return " ".join(PAGES[page].split()[4 : 4 + count])


# The last page is beyond `max_examples`.
LEAKS = [f"So {SENTENCE.upper()} they say", words_of_page(0, 13), f"Again {words_of_page(0, 13)}"]
CLEAN = [words_of_page(1, 12), PAGES[2], "Nothing of the kind"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "test.txt").write_text("\n\n".join(PAGES))
    (tmp_path / "web.txt").write_text("\n\n".join(LEAKS + CLEAN))
    datasets = {"raw": {"path": "web.txt"}, "test": {"path": "test.txt"}, **DATASETS}
    datasets["text"] = {"path": "web.txt", "filters": ["decontaminate"]}
    return Project(
        tmp_path,
        datasets=datasets,
        pretrain={"bert": tiny_bert(), "gpt": tiny_gpt()},
        finetune={"glue": tiny_glue(tasks=["mrpc"])},
        evaluate={
            "lm": tiny_lm(dataset="test", max_examples=2),
            "held_out": tiny_lm(dataset="text", max_examples=None, holdout_fraction=0.02),
        },
    )


def run_up_to(plan, key):
    for parent in plan.graph.steps[key].parents:
        run_up_to(plan, parent.key)
    Executor(plan.store).run(plan.graph.steps[key])


def kept(project):
    plan = project.plan()
    (step,) = (step for step in plan.graph.steps.values() if step.kind.name == "filter")
    run_up_to(plan, step.key)
    return documents_of(*sorted(plan.store.path(step.output()).iterdir()), **CLEANED_READING)


def with_options(project, **options):
    project.study["datasets"]["text"]["filters"] = [{"kind": "decontaminate", "options": options}]
    return project


def test_it_drops_every_document_that_overlaps_what_its_models_are_scored_on(project):
    assert kept(project) == CLEAN
    assert kept(with_options(project, entries="lm")) == [LEAKS[0], *CLEAN]
    assert kept(with_options(project, n=12)) == CLEAN[1:]


def test_finding_the_examples_adds_no_model_and_no_warning(project, caplog):
    def planned():
        caplog.clear()
        kinds = [step.kind.name for step in project.plan().graph.steps.values()]
        return sorted(kind for kind in kinds if kind != "filter"), list(caplog.messages)

    project.study["evaluate"] |= {"ni": scored_ni(models="gpt"), "sft": scored_sft(models="gpt")}
    project.study["pretrain"]["bert"]["schedule"] = {"warmup_steps": 99}
    with_filter = planned()
    project.study["datasets"]["text"]["filters"] = ["c4"]
    assert with_filter == planned()
    assert with_filter[1]


def test_the_check_finds_the_documents_of_lm_and_none_after_the_filter(project):
    check = {"benchmark": "contamination", "corpus": ["raw", "text"], "entries": "lm"}
    project.study["evaluate"]["overlap"] = check
    plan, found = project.plan(), {}
    for run in (run for run in plan.graph.outline.runs if run.entry == "overlap"):
        run_up_to(plan, run.step.key)
        score = plan.store.manifest(run.step).result["scores"][0]
        found[run.model] = score["metric"], score["value"], score["examples"]
    assert found == {"raw": ("contaminated", 50, 2), "text": ("contaminated", 0, 2)}
    check["entries"] = "held_out"
    with pytest.raises(UserError, match="'held_out' scores Megatron data or a held-out part"):
        project.plan()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entries": "glu"}, "'glu' is not an entry with examples to drop. Did you mean 'glue'"),
        ({"entries": "held_out"}, "has no text of its own"),
        ({"words": 8}, "words: .*It takes entries, n and min_words"),
    ],
)
def test_faulty_options_are_refused(project, options, message):
    with pytest.raises(UserError, match=message):
        with_options(project, **options).plan()


def test_it_is_refused_in_a_study_without_examples(project):
    del project.study["finetune"], project.study["evaluate"]
    with pytest.raises(UserError, match="there are no examples to drop"):
        project.plan()
