import pytest
from support.hostile_names import NAMES
from support.stored_results import DIVERGED, anything, report
from support.studies import Project, tiny_bert, tiny_glue


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """A study with plots whose title, arms and notes would all act as markup somewhere."""
    arms = {name: {"learning_rate": 0.001 * (index + 1)} for index, name in enumerate(NAMES)}
    project = Project(
        tmp_path_factory.mktemp("hostile"),
        pretrain={"bert": tiny_bert(matrix={"arm": arms}, seeds=[0, 1])},
        finetune={"my_glue": tiny_glue(grid={"learning_rate": [1e-4, 3e-4]}, seeds=[0])},
        report={"title": " ".join(NAMES), "baseline": {"arm": NAMES[0]}},
    )
    project.study["datasets"]["glue"]["note"] = " ".join([*NAMES, "日本"])

    def make_up(run):
        lost = run.entry == "my_glue" and run.arm["arm"] == NAMES[-1] and run.seeds["pretrain_seed"]
        return DIVERGED if lost else anything(run)

    report(project, make_up)
    return project
