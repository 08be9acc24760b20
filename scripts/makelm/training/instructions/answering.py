"""Answers a set of prompts in fixed chunks, which jobs and ranks share and a rerun finds again."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from makelm.config.instructions import Decoding
from makelm.data.instructions.codec import Ids
from makelm.files import read_json, write_json
from makelm.models.generation import generate_answers
from makelm.models.text_models import TextModel, load_text_model
from makelm.planning.instructions import ANSWERS_FILE
from makelm.store.context import StepContext
from makelm.training.engines import make_engine
from makelm.training.gpu.updates import usable_bytes
from makelm.training.instructions.objective import require_causal
from makelm.training.instructions.tuning import fp16_warnings, show_warnings
from makelm.training.objective import LossModule

log = logging.getLogger(__name__)

CHUNK_SIZE = 128
# A GPU decodes a thousand rows nearly as fast as a hundred.
_CHUNKS_AT_ONCE_ON_GPU = 16


@dataclass(frozen=True)
class Questions:
    prompt: Callable[[int], tuple[Ids, bool]]
    """For a question's number, its tokens and whether some were cut off."""
    count: int
    cut_means: str
    warnings: Sequence[str] = ()


class Answerer:
    def __init__(
        self, context: StepContext, read: Callable[[StepContext, TextModel], Questions]
    ) -> None:
        self._context, self._settings = context, Decoding.pick(context.settings)
        self._text_model = load_text_model(context.paths["model"], context.paths.get("base"))
        require_causal(self._text_model.model)
        self._questions = read(context, self._text_model)
        objective = LossModule(self._text_model.model)
        self._engine = make_engine(context, objective, self._settings.precision)
        self._chunks = range(math.ceil(self._questions.count / CHUNK_SIZE))

    def do_part(self) -> dict[str, Any]:
        self._answer(self._chunks[self._context.part :: self._context.num_parts])
        return {}

    def do_rest(self) -> dict[str, Any]:
        """Answer what no part has answered, and write all answers in order."""
        context, engine, count = self._context, self._engine, self._questions.count
        warnings = [*self._questions.warnings, *fp16_warnings(self._text_model.model, engine)]
        own = self._answer(self._chunks[engine.rank :: engine.num_ranks])
        engine.record_peak_memory()
        found = {number: chunk for chunks in engine.gather(own) for number, chunk in chunks.items()}
        if not engine.is_rank_zero:
            return {}
        answers = [answer for number in self._chunks for answer in found[number]["answers"]]
        write_json(context.folder / ANSWERS_FILE, answers)
        if cut := sum(chunk["cut"] for chunk in found.values()):
            warnings.append(f"{cut:,} of {count:,} scored prompts {self._questions.cut_means}.")
        show_warnings(context, warnings)
        return {"status": "ok", "truncated_prompts": cut, "warnings": warnings}

    def _answer(self, numbers: Sequence[int]) -> dict[int, dict[str, Any]]:
        """These chunks, of which only the missing ones are made."""
        missing = [number for number in numbers if not self._path(number).exists()]
        size = _CHUNKS_AT_ONCE_ON_GPU if self._context.resources.gpus else 1
        for start in range(0, len(missing), size):
            self._write_chunks(missing[start : start + size])
        return {number: read_json(self._path(number)) for number in numbers}

    def _write_chunks(self, numbers: Sequence[int]) -> None:
        resources, settings, questions = self._context.resources, self._settings, self._questions
        places = range(questions.count)
        chunks = [
            [questions.prompt(place) for place in places[n * CHUNK_SIZE : (n + 1) * CHUNK_SIZE]]
            for n in numbers
        ]
        assert settings.max_new_tokens
        with self._engine.kernels(), self._engine.autocast():
            answers = generate_answers(
                self._text_model, [prompt for chunk in chunks for prompt, _ in chunk],
                settings.max_new_tokens, max_rows=resources.micro_batch_size,
                gpu_bytes=usable_bytes(resources) if resources.gpus else None,
                stop=settings.stop or (),
            )  # fmt: skip
        texts = (answer.strip() for answer in answers)
        for number, chunk in zip(numbers, chunks, strict=True):
            cut = sum(is_cut for _, is_cut in chunk)
            write_json(self._path(number), {"answers": [*islice(texts, len(chunk))], "cut": cut})
        log.info("%s: chunk %d of %d", self._context.name, numbers[-1] + 1, len(self._chunks))

    def _path(self, number: int) -> Path:
        return self._context.scratch / f"answers-{number:06d}.json"
