"""A decoder's classifier finds an example's last token by the padding id in its config."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.instructions import tiny_model
from support.studies import Project, tiny_glue
from transformers import AutoModelForSequenceClassification

from makelm.benchmarks.glue.classification import Classifier
from makelm.benchmarks.glue.task_data import TaskData
from makelm.models.folders import load_config, load_model
from makelm.store.execute import Executor


@pytest.mark.parametrize("pad_id", [None, 2, -1])
def test_an_examples_logits_dont_depend_on_its_batch(tmp_path, pad_id):
    folder = Path(tiny_model(tmp_path / "llama", "llama"))
    config = load_config(folder)
    config.pad_token_id = pad_id
    plan = Project(tmp_path, finetune={"glue": tiny_glue(models=[str(folder)])}).plan()
    (task, trial, _), executor = plan.todo.values(), Executor(plan.store)
    executor.run(task)
    encoded = TaskData(executor.prepare(trial)[0], config, 128).encoded("train")
    model = Classifier(load_model(AutoModelForSequenceClassification, folder, config)[0]).eval()
    shortest, *_, longest = np.argsort(encoded.lengths).tolist()
    alone, padded = (
        model(encoded.collate(rows).tensors)["logits"][0]
        for rows in ([shortest], [shortest, longest])
    )
    torch.testing.assert_close(padded, alone)
