"""For objectives that train on rows of tokens: weights for corpora, and one validation corpus."""

from typing import Annotated, Any, Self

from pydantic import NonNegativeFloat, model_validator

from makelm.config.settings import InvalidSetting, Keying, OneOrMore
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config
from makelm.planning.pretraining import Pretraining, add_dataset_shards
from makelm.planning.pretraining_checks import is_same_text
from makelm.planning.sources import find_dataset
from makelm.planning.steps import Input

VALIDATION = "validation_corpus"
"""The setting, and the role of its shards. They hold nothing out, so all of it is in `train`."""


class Mixture(Pretraining):
    corpus_weights: OneOrMore[NonNegativeFloat] | None = None
    """Each corpus's share of the samples, in the order of `corpus`. By default its size. A corpus
    of weight 0 is not trained on, but its held-out part is still scored."""
    validation_corpus: Annotated[str | None, Keying.NEVER] = None
    """A dataset of other text to score, in place of the held-out parts of `corpus`, so that arms
    on different corpora compare."""

    @model_validator(mode="after")
    def _weighs_each_corpus(self) -> Self:
        if self.corpus_weights is not None and len(self.corpus_weights) != len(self.corpus):
            message = f"give one weight for each of {', '.join(self.corpus)}"
            raise InvalidSetting("corpus_weights", message)
        if self.corpus_weights is not None and not any(self.corpus_weights):
            raise InvalidSetting("corpus_weights", "give at least one corpus a weight above 0")
        return self


def validation_input(builder: Builder, config: Config[Any], tokenizer: Input) -> dict[str, Input]:
    """Empty for a configuration that scores its own corpora's held-out parts."""
    settings: Mixture = config.settings
    if not (name := settings.validation_corpus):
        return {}
    scored = find_dataset(builder, config, (VALIDATION,), name)
    for index, corpus in enumerate(settings.corpus):
        if is_same_text(find_dataset(builder, config, ("corpus", index), corpus), scored):
            message = f"all of '{name}' is scored, and '{corpus}' trains on the same text."
            raise config.error(VALIDATION, f"{message} Name a dataset of other text.")
    shards = add_dataset_shards(
        builder, config, (VALIDATION,), name, tokenizer, holdout_fraction=0.0
    )
    return {VALIDATION: shards}
