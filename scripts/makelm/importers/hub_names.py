"""Today's names of the models and datasets that older jobs name."""

import re

from makelm.importers.conversion import Conversion, Section, to_fill_in
from makelm.importers.options import Value, derived

_NAMESPACES = {
    "bert-": "google-bert",
    "roberta-": "FacebookAI",
    "xlm-roberta-": "FacebookAI",
    "distilbert-": "distilbert",
    "distilroberta-": "distilbert",
    "distilgpt2": "distilbert",
    "albert-": "albert",
    "gpt2": "openai-community",
    "t5-": "google-t5",
}
# The same data under a namespace.
_MOVED = {
    "wikitext": "Salesforce/wikitext",
    "c4": "allenai/c4",
    "openwebtext": "Skylion007/openwebtext",
    "cc_news": "vblagoje/cc_news",
    "imdb": "stanfordnlp/imdb",
    "ag_news": "fancyzhx/ag_news",
}
# Loading scripts that `datasets` no longer runs, each with the nearest data that it reads.
_RETIRED = {
    "bookcorpusopen": "lucadiliello/bookcorpusopen",
    "bookcorpus": "lucadiliello/bookcorpusopen",
    "the_pile": "monology/pile-uncopyrighted",
}
_WIKIPEDIA, _WIKIPEDIA_DATE = "wikimedia/wikipedia", "20231101"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FOLDER_NAME = re.compile(r"(outputs?|checkpoints?|models?|data|tokenizers?)/.*|.*/checkpoint-\d+")


def find_model(job: Conversion, old: Value[str], wanted: str) -> Value[str]:
    """A model or tokenizer that `from_pretrained` was given: a folder, or a name on the hub."""
    name = old.value
    is_path = not _HUB_NAME.fullmatch(name) or _FOLDER_NAME.fullmatch(name)
    if is_path or (old.given and job.find(name, suffixes=("/.",))):
        return job.path(old, wanted)
    return derived(on_hub, old) if (on_hub := hub_name(name)) else to_fill_in(wanted, old)


def hub_name(name: str) -> str | None:
    """The model as a study names it, or None if its namespace is unknown."""
    if "/" in name:
        return f"hf://{name}"
    namespace = next((to for start, to in _NAMESPACES.items() if name.startswith(start)), None)
    return namespace and f"hf://{namespace}/{name}"


def put_hub_dataset(job: Conversion, dataset: Section, old: Value[tuple[str, str]]) -> None:
    """A corpus that `load_dataset(name, subset)` was given. A substitute gets a note."""
    name, subset = old.value
    bare = name.removeprefix("legacy-datasets/").removeprefix("bookcorpus/")
    repo, new_subset = _MOVED.get(name, name), "" if subset == "plain_text" else subset
    is_substitute = bare in _RETIRED
    if bare == "wikipedia":
        language = subset.partition(".")[2] or "en"
        repo, new_subset, is_substitute = _WIKIPEDIA, f"{_WIKIPEDIA_DATE}.{language}", True
    elif is_substitute:
        repo, new_subset = _RETIRED[bare], ""
    if "/" in repo:
        dataset.put("hf", repo, old)
    else:
        dataset.put("hf", to_fill_in("the dataset as namespace/name", derived(name, old)))
    dataset.put("subset", new_subset or None, old)
    if is_substitute:
        was, now = f"{name} {subset}".strip(), f"{repo} {new_subset}".strip()
        note = f"Different data: {now} stands in for {was}, whose loading script is retired."
        dataset.put("note", note, old)
        job.differs(note)
