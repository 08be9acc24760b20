"""Answers a set of prompts in fixed chunks, which jobs and ranks share and a rerun finds again."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from makelm.data.instructions.codec import Ids
from makelm.files import read_json, write_json
from makelm.models.generation import generate_answers
from makelm.models.text_models import TextModel, load_text_model
from makelm.store.context import StepContext
from makelm.study.instruction_settings import Decoding
from makelm.study.instructions import ANSWERS_FILE
from makelm.training.engines import make_engine
from makelm.training.instructions.objective import require_causal
from makelm.training.instructions.tuning import fp16_warnings, show_warnings
from makelm.training.objective import Objective

log = logging.getLogger(__name__)

CHUNK_SIZE = 128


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
        objective = Objective(self._text_model.model)
        self._engine = make_engine(context, objective, self._settings.precision)
        self._chunks = range(math.ceil(self._questions.count / CHUNK_SIZE))

    def do_part(self) -> dict[str, Any]:
        for number in self._chunks[self._context.part :: self._context.num_parts]:
            self._chunk(number)
        return {}

    def do_rest(self) -> dict[str, Any]:
        """Answer what no part has answered, and write all answers in order."""
        context, engine, count = self._context, self._engine, self._questions.count
        warnings = [*self._questions.warnings, *fp16_warnings(self._text_model.model, engine)]
        own = {
            number: self._chunk(number) for number in self._chunks[engine.rank :: engine.num_ranks]
        }
        found = {number: chunk for chunks in engine.gather(own) for number, chunk in chunks.items()}
        if not engine.is_leader:
            return {}
        answers = [answer for number in self._chunks for answer in found[number]["answers"]]
        write_json(context.folder / ANSWERS_FILE, answers)
        if cut := sum(chunk["cut"] for chunk in found.values()):
            warnings.append(f"{cut:,} of {count:,} scored prompts {self._questions.cut_means}.")
        show_warnings(context, warnings)
        return {"status": "ok", "truncated_prompts": cut, "warnings": warnings}

    def _chunk(self, number: int) -> dict[str, Any]:
        context, settings, questions = self._context, self._settings, self._questions
        path = context.scratch / f"answers-{number:06d}.json"
        if path.exists():
            return dict(read_json(path))
        places = range(questions.count)[number * CHUNK_SIZE : (number + 1) * CHUNK_SIZE]
        prompts, are_cut = zip(*map(questions.prompt, places), strict=True)
        assert settings.max_new_tokens
        with self._engine.autocast():
            answers = generate_answers(
                self._text_model, prompts, settings.max_new_tokens,
                max_rows=context.resources.micro_batch_size, stop=settings.stop or (),
            )  # fmt: skip
        chunk = {"answers": [answer.strip() for answer in answers], "cut": sum(are_cut)}
        write_json(path, chunk)
        log.info("%s: chunk %d of %d", context.name, number + 1, len(self._chunks))
        return chunk
