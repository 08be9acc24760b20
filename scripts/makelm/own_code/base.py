"""The classes that a user's file derives from. Their fields become the entry's settings."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from makelm.config.settings import Settings
from makelm.metrics.metric import Metric


class Plugin(Settings):
    dry_run: ClassVar[bool] = True
    """Try it at planning on a tiny random model. Turn this off if it needs the real one."""


class Benchmark(Plugin):
    """Scores each row of a file with a model."""

    metrics: ClassVar[Sequence[Metric]] = ()
    columns: ClassVar[Sequence[str]] = ()
    """Those that every row must have."""
    model_class: ClassVar[str] = "AutoModelForCausalLM"
    """The class of `transformers` that loads the model."""

    def score(self, model: Any, tokenizer: Any, row: dict[str, Any]) -> Mapping[str, Any]:
        """The row's value in each column that a metric reads, and in any others worth keeping."""
        raise NotImplementedError

    def score_batch(
        self, model: Any, tokenizer: Any, rows: list[dict[str, Any]]
    ) -> Sequence[Mapping[str, Any]]:
        """Override this in place of `score` to run `batch_size` rows at once."""
        return [self.score(model, tokenizer, row) for row in rows]


class Objective(Plugin):
    """Trains with another loss on a built-in objective's batches."""

    base: ClassVar[str] = "clm"
    """The built-in that gives the settings, the model, the batches and the held-out loss."""

    def loss(self, model: Any, input_ids: Any, targets: Any) -> Any:
        """A loss for each position or each row, which is summed and divided by the targets.

        Both tensors are (rows, length). `targets[r, t]` is the token to predict from position `t`,
        or -100. A dict may hold the result as `loss`, beside further terms to log.
        """
        raise NotImplementedError
