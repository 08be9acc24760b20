"""One cell of a table: the runs of one arm on one score, reduced to a value for each replicate."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from makelm.config.schema import Spread
from makelm.metrics.metric import LOSS, Metric
from makelm.planning.specs import EntrySpec
from makelm.results.intervals import Estimate, Noise, mean_of
from makelm.results.runs import WORSENED, Outcome
from makelm.results.wording import format_number

AT_CHANCE = "at chance"


@dataclass(frozen=True, order=True)
class Column:
    task: str
    """Empty where the table has one task, such as the corpus in pretraining."""
    split: str
    metric: str
    spec: EntrySpec = field(default=EntrySpec(), compare=False, repr=False)
    averaged: tuple["Column", ...] = field(default=(), compare=False, repr=False)

    @cached_property
    def declared(self) -> Metric:
        return self.spec.metric(self.metric)

    @property
    def higher_is_better(self) -> bool | None:
        """An average has the direction that all its parts share."""
        directions = {column.declared.higher_is_better for column in self.averaged or (self,)}
        return directions.pop() if len(directions) == 1 else None

    @property
    def heading(self) -> str:
        part = self.split.removeprefix("validation").removeprefix("_")
        if self.metric == LOSS.name and not part:
            part = "held-out"
        words = (self.spec.task_title(self.task), part, self.declared.label)
        return " ".join(word for word in words if word)

    def is_of(self, score: dict[str, Any]) -> bool:
        return (score["split"], score["metric"]) == (self.split, self.metric)

    def format(self, value: float, *, signed: bool = False, nonzero: bool = False) -> str:
        return format_number(value, self.declared.digits, signed=signed, nonzero=nonzero)


@dataclass(frozen=True)
class Part:
    """The runs behind one score, and its weight in the cell. An average has several."""

    column: Column
    outcomes: Sequence[Outcome]
    weight: float = 1.0
    task: str | None = None
    """One of the runs' tasks or categories, in place of their total."""
    origin: float = 0.0
    """Subtracted from the score before it is weighted."""

    def score_of(self, outcome: Outcome) -> dict[str, Any] | None:
        return outcome.score(self.column.split, self.column.metric, self.task)

    @cached_property
    def scored(self) -> list[tuple[Outcome, dict[str, Any]]]:
        found = ((outcome, self.score_of(outcome)) for outcome in self.outcomes)
        return [(outcome, score) for outcome, score in found if score and outcome.selected]

    def by_replicate(self, replicate: str | None) -> dict[int, list[tuple[Outcome, Any]]]:
        groups = defaultdict(list)
        for outcome, score in self.scored:
            groups[outcome.run.seeds[replicate] if replicate else 0].append((outcome, score))
        return groups


@dataclass(eq=False)
class Cell:
    column: Column
    parts: list[Part]
    spread: Spread = "interval"
    mark: str = field(default="", init=False)
    """A letter for its examples, where the column's cells don't all have the same ones."""

    @cached_property
    def outcomes(self) -> list[Outcome]:
        return list({id(one): one for part in self.parts for one in part.outcomes}.values())

    @cached_property
    def scores(self) -> list[dict[str, Any]]:
        return [score for part in self.parts for _, score in part.scored]

    @cached_property
    def _seed_names(self) -> list[str]:
        """Those that all its runs have, the earliest first."""
        seeds = [outcome.run.seeds for outcome in self.outcomes]
        shared = [name for name in seeds[0] if all(name in other for other in seeds)]
        return sorted(shared, key=lambda name: ("pretrain" not in name, -len(name)))

    @cached_property
    def replicate(self) -> str | None:
        """The earliest seed that varies, or else the last. None for a model without seeds."""
        seeds, names = [outcome.run.seeds for outcome in self.outcomes], self._seed_names
        varied = [name for name in names if len({each[name] for each in seeds}) > 1]
        return varied[0] if varied else names[-1] if names else None

    @cached_property
    def fingerprint(self) -> tuple[str, ...] | None:
        """None unless each part's runs were all scored on the same examples."""
        found = [{score["fingerprint"] for _, score in part.scored} for part in self.parts]
        return tuple(map(min, found)) if all(len(each) == 1 for each in found) else None

    @cached_property
    def lost(self) -> Counter[str]:
        """The runs that give no value, by the reason."""
        lost = Counter[str]()
        for one in self.outcomes:
            if one.status != "ok":
                lost[one.status] += 1
            elif len(self.parts) == 1 and self.parts[0].score_of(one) is None:
                lost["unscored"] += 1
        return lost

    @property
    def diverged_seeds(self) -> set[int]:
        """The replicates that have no value since their runs diverged."""
        runs = (one.run for one in self.outcomes if one.status == "diverged")
        return {run.seeds[self.replicate] for run in runs if self.replicate} - self.values.keys()

    @cached_property
    def values(self) -> dict[int, float]:
        """For each replicate, the mean over the seeds within it."""
        is_whole = all(len(part.scored) == len(part.outcomes) for part in self.parts)
        if self.fingerprint is None or (len(self.parts) > 1 and not is_whole):
            return {}
        groups = [part.by_replicate(self.replicate) for part in self.parts]
        if any(group.keys() != groups[0].keys() for group in groups):
            return {}
        return {
            seed: sum(
                part.weight * (fmean(score["value"] for _, score in group[seed]) - part.origin)
                for part, group in zip(self.parts, groups, strict=True)
            )
            for seed in groups[0]
        }

    @cached_property
    def estimate(self) -> Estimate | None:
        return mean_of(list(self.values.values())) if self.values else None

    @property
    def sd(self) -> float | None:
        """Over the replicates."""
        if not self.estimate or len(self.values) < 2:
            return None
        return stdev(self.values.values()) if self.estimate.noises else 0.0

    @cached_property
    def chance(self) -> Estimate | None:
        """What guessing would score on the same examples, if the scores say."""
        if not self.values or any("chance" not in score for score in self.scores):
            return None
        firsts = [(part, part.scored[0][1]) for part in self.parts]
        level = sum(part.weight * (score["chance"] - part.origin) for part, score in firsts)
        variance = sum((part.weight * score["chance_deviation"]) ** 2 for part, score in firsts)
        examples = sum(score["examples"] for _, score in firsts)
        return Estimate(level, (Noise(variance, examples),) if variance else ())

    @cached_property
    def is_at_chance(self) -> bool:
        """Whether a guesser's luck and the spread over seeds explain the distance from chance."""
        if not (self.chance and self.estimate):
            return False
        noises = self.chance.noises + self.estimate.noises
        gap = Estimate(self.estimate.value - self.chance.value, noises)
        return abs(gap.value) <= (gap.margin() or 0.0)

    @property
    def is_of_fixed_model(self) -> bool:
        """Whether its first pretraining was not repeated, whatever came after that."""
        if len(self.values) == 1 or "pretrain" not in (self.replicate or ""):
            return True
        return self.replicate != self._seed_names[0]

    @property
    def is_constant(self) -> bool:
        return len(self.parts) == 1 and any(score.get("constant") for score in self.scores)

    @cached_property
    def remarks(self) -> list[str]:
        remarks = [f"{count} {reason}" for reason, count in self.lost.items()]
        if any(outcome.awaits_selection for outcome in self.outcomes):
            return ["not selected yet", *remarks]
        if not self.values and len(self.parts) > 1:
            return ["incomplete"]
        if self.scores and self.fingerprint is None:
            return ["seeds scored on different examples", *remarks]
        if count := sum(bool(one.setback) for one in self.outcomes):
            remarks.append(f"{count} {WORSENED}")
        if self.is_constant:
            count = sum(bool(score.get("constant")) for score in self.scores)
            some = f" in {count} of {len(self.scores)}" if count < len(self.scores) else ""
            remarks.append(f"constant{some}")
        if len(self.values) > 1 and self.estimate and not self.estimate.noises:
            remarks.append("no variance")
        if self.is_at_chance:
            remarks.append(AT_CHANCE)
        return remarks

    @cached_property
    def text(self) -> str:
        if self.estimate is None:
            return ", ".join(self.remarks)
        text = self.column.format(self.estimate.value)
        if margin := self.sd if self.spread == "sd" else self.estimate.margin():
            text += f" ± {self.column.format(margin, nonzero=True)}"
        if asides := [*([f"n={len(self.values)}"] if self.replicate else []), *self.remarks]:
            text += f" ({', '.join(asides)})"
        return f"{text} [{self.mark}]" if self.mark else text
