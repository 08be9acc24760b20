"""What can be held of the GPU path on a CPU: no waiting for the device, and prefetching."""

import threading
from unittest import mock

import pytest
import torch
from support.engine_studies import assert_agree
from support.gpt import tiny_gpt
from support.ranks import cases_of
from support.studies import tiny_bert
from support.troubles import STEPS, unbroken_case
from support.vaes import tiny_vae, vae_project
from torch.utils._python_dispatch import TorchDispatchMode

from makelm.training.causal_rows import CausalDataLoader
from makelm.training.engine import Engine
from makelm.training.objective import Prefetcher


class Readings(TorchDispatchMode):
    """Notes each operation for which a host would wait: it gives a number, or a shape, by value."""

    def __init__(self):
        super().__init__()
        self.waiting, self.count = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        if operation is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = bool(by_value & set(operation.tags))
        self.waiting += [str(operation)] * waits
        return operation(*args, **(kwargs or {}))


def test_no_update_reads_a_value_back(tmp_path):
    # Dropout on a CPU has a generator of its own, which a GPU does without.
    shape = {"layers": 2, "hidden_size": 16, "heads": 2, "dropout": 0}
    short = {"steps": 2, "precision": "bf16", "max_eval_examples": 1}
    pretrain = {
        "bert": tiny_bert(model=shape, **short),
        "gpt": tiny_gpt(shape, **short),
        "llama": tiny_gpt(shape | {"type": "llama"}, **short),
        "vae": tiny_vae(model=shape, **short),
    }
    update = Engine.update
    for case in cases_of(vae_project(tmp_path, pretrain=pretrain), run=False).values():
        readings = Readings()

        def watched(engine, samples, collate, rate, readings=readings):
            # Collating is the host's own work.
            made = {tuple(part): collate(part) for part in engine._parts(samples)}
            with readings:
                return update(engine, samples, lambda part: made[tuple(part)], rate)

        case.resources["micro_batch_size"] = 4
        with mock.patch.object(Engine, "update", watched):
            case.run_here()
        assert readings.count > 500
        assert readings.waiting == [], case.step.name
    with Readings() as readings:
        values = torch.ones(2)
        float(values[values > 0].sum())
    assert len(readings.waiting) == 2


def test_prefetched_batches_are_made_once_in_a_thread_and_change_nothing(tmp_path):
    unbroken = unbroken_case(tmp_path / "plain")
    prepare, collate, threads = Engine._prepare, CausalDataLoader.collate, []

    def with_prefetching(engine, *arguments):
        engine._prefetcher = Prefetcher(engine.device)
        prepare(engine, *arguments)

    def noted(*arguments):
        threads.append(threading.current_thread())
        return collate(*arguments)

    with (
        mock.patch.object(Engine, "_prepare", with_prefetching),
        mock.patch.object(CausalDataLoader, "collate", noted),
    ):
        case = unbroken.copy(tmp_path / "ahead").run_here()
    assert len(threads) == STEPS
    assert threading.main_thread() not in threads
    assert case.manifest.outputs == unbroken.manifest.outputs


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled_training_agrees_with_eager(tmp_path, ranks):
    eager = unbroken_case(tmp_path / "eager", batch_size=4)
    case = eager.copy(tmp_path / "compiled", compile=True, ranks_per_node=ranks)
    cache = tmp_path / "inductor"
    done = case.work(TORCHINDUCTOR_CACHE_DIR=str(cache), TORCHINDUCTOR_COMPILE_THREADS="1")
    assert done.returncode == 0, done.stderr
    assert list(cache.rglob("*.so"))
    assert_agree(case, eager)
