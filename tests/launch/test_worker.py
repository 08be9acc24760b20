"""How a worker's batch ends when one step has failed and time then runs out."""

from unittest import mock

import pytest
from support.launches import freeze
from support.studies import Project, tiny_bert, tiny_glue

from makelm.errors import UserError
from makelm.launch.worker import Worker
from makelm.store.execute import Executor
from makelm.store.time_limits import PAUSED, Paused


@pytest.mark.parametrize(("error", "code"), [(UserError("a typo"), PAUSED), (OSError("lost"), 1)])
def test_only_bad_input_leaves_it_a_pause(tmp_path, error, code):
    project = Project(
        tmp_path, pretrain={"bert": tiny_bert()}, finetune={"glue": tiny_glue(seeds=[0, 1])}
    )
    launch, jobs = freeze(project)
    job = next(job for job in jobs if job.rule == "finetune_glue")
    with mock.patch.object(Executor, "run", side_effect=[error, Paused]):
        assert Worker(launch, job).run_alone() == code
    assert [failure["step"] for failure in launch.failures()] == [job.steps[0].name]
