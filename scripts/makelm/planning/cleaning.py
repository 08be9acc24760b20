"""The steps between a corpus's files and its readers: one for each filter, then MinHash's three.

A step that cleans takes the input `corpus` and leaves JSONL files, so that whatever reads a corpus
can read the last. None depends on a tokenizer or a name, so arms and entries share the steps for
as long as they clean the same text alike.
"""

from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

from makelm.config.datasets import PUBLISHED_FILTERS, Dataset, Filter
from makelm.errors import UserError
from makelm.planning.builder import Builder
from makelm.planning.steps import Input, StepType

FILTER = StepType(
    "filter", "preprocess", 1, "makelm.data.corpus.filtering:merge_filtered", "merge_filtered",
    part_function="makelm.data.corpus.filtering:filter_pieces", part_rule="filter_pieces",
    subfolder="files", work="makelm.cost.work:count_cleaned",
)  # fmt: skip
SIGNATURES = StepType(
    "minhash_signatures", "preprocess", 1, "makelm.data.corpus.minhash:merge_signatures",
    "merge_signatures", part_function="makelm.data.corpus.minhash:sign_pieces",
    part_rule="sign_pieces", work="makelm.cost.work:count_signatures",
)  # fmt: skip
CLUSTERS = StepType(
    "minhash_clusters", "preprocess", 1, "makelm.data.corpus.minhash:merge_clusters",
    "merge_clusters", part_function="makelm.data.corpus.minhash:match_bands",
    part_rule="match_bands",
)  # fmt: skip
DEDUPLICATE = StepType(
    "minhash", "preprocess", 1, "makelm.data.corpus.minhash:merge_deduplicated",
    "merge_deduplicated", part_function="makelm.data.corpus.minhash:deduplicate_pieces",
    part_rule="deduplicate_pieces", subfolder="files", work="makelm.cost.work:count_cleaned",
)  # fmt: skip
STEP_TYPES = (FILTER, SIGNATURES, CLUSTERS, DEDUPLICATE)
CLEANING_KINDS = (FILTER.name, DEDUPLICATE.name)
"""Those that leave a corpus."""

CLEANED_READING = {"documents": "blank_lines", "text_column": "text", "encoding": "utf-8"}
MINHASH_PACKAGES = ("datatrove", "rensa")
_FILTER_PACKAGES = ("datatrove", "spacy")


def installed_versions(packages: Sequence[str]) -> dict[str, str]:
    """They enter keys, since another version may keep other documents."""
    try:
        return {name: metadata.version(name) for name in packages}
    except metadata.PackageNotFoundError as error:
        raise UserError(
            f"this needs {error.name}, from the extra 'cleaning'. "
            "Install it with: pip install datatrove==0.10.1 'rensa>=0.5,<0.6' 'spacy>=3.8,<4'"
        ) from None


def filter_settings(one: Filter) -> dict[str, Any]:
    """A user's file is the input `code`, so that its path stays out of the key."""
    return {
        "filter": one.plugin[1] if one.plugin else one.kind,
        **one.model_dump(mode="json", include={"options"}),
        "packages": installed_versions(_FILTER_PACKAGES if one.kind in PUBLISHED_FILTERS else ()),
    }


def add_cleaning(
    builder: Builder,
    name: str,
    dataset: Dataset,
    text: Input,
    filters: Sequence[tuple[Filter, Mapping[str, Input]]],
) -> tuple[Input, dict[str, Any]]:
    """What is left of the dataset's `text`, and the settings by which to read that.
    Each of the `filters` comes with the further inputs that it needs."""
    reading, earlier = dataset.reading(), dict[str, Input]()
    for one, needs in filters:
        try:
            settings = reading | filter_settings(one)
        except UserError as error:
            raise builder.document.error(("datasets", name, "filters"), str(error)) from None
        step = builder.add(FILTER, name, settings, {"corpus": text, **earlier, **needs})
        earlier = {"earlier": step.output()}
    if earlier:
        text, reading = earlier["earlier"], dict(CLEANED_READING)
    if dataset.deduplicate == "minhash":
        try:
            settings = reading | {"packages": installed_versions(MINHASH_PACKAGES)}
        except UserError as error:
            raise builder.document.error(("datasets", name, "deduplicate"), str(error)) from None
        signatures = builder.add(SIGNATURES, name, settings, {"corpus": text}).output()
        clusters = builder.add(CLUSTERS, name, {}, {"signatures": signatures}).output()
        inputs = {"corpus": text, "clusters": clusters}
        text = builder.add(DEDUPLICATE, name, reading, inputs).output()
        reading = dict(CLEANED_READING)
    return text, reading
