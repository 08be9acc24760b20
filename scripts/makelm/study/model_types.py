"""The model types that `transformers` offers, read from its source: importing it takes seconds."""

import functools
import importlib.util
import re
from pathlib import Path

from makelm.errors import suggest
from makelm.study.settings import InvalidSetting


@functools.cache
def model_types(head: str) -> frozenset[str]:
    """The types with a head such as `MASKED_LM`; empty where `transformers` is not installed."""
    package = importlib.util.find_spec("transformers")
    if package is None or package.origin is None:
        return frozenset()
    source = (Path(package.origin).parent / "models/auto/modeling_auto.py").read_text("utf-8")
    table = re.search(
        rf"^MODEL_FOR_{head}_MAPPING_NAMES = .*?^\)", source, re.DOTALL | re.MULTILINE
    )
    return frozenset(re.findall(r'\(\s*"([\w.-]+)",', table[0]) if table else ())


def check_model_type(name: str, head: str) -> None:
    known = model_types(head)
    if known and name not in known:
        kind = head.lower().replace("_lm", " LM")
        raise InvalidSetting(
            "type", f"'{name}' is no {kind} in transformers. {suggest(name, known)}"
        )
