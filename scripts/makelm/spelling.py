"""Values in messages: spelt as a study would have them, and never cut without a sign."""

import json
import re
from collections.abc import Mapping

_PLAIN = re.compile(r"[^\W\d][\w./@+-]*(:[\w./@+-]+)?")
_KEYWORDS = ("true", "false", "null")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def spelled(value: object) -> str:
    """In YAML's flow style."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{spelled(k)}: {spelled(v)}' for k, v in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spelled, value))}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        mantissa, exponent = f"{value:.12e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    if isinstance(value, str) and (not _PLAIN.fullmatch(value) or value.lower() in _KEYWORDS):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def quoted(value: object, most: int = 60) -> str:
    """For a sentence: a text in quotes, anything else as it is spelt, on one line."""
    text = excerpt(value if isinstance(value, str) else spelled(value), most)
    text = _CONTROL.sub(lambda found: json.dumps(found[0])[1:-1], text)
    return f"'{text}'" if isinstance(value, str) else text


def excerpt(text: str, most: int) -> str:
    """Its start, up to the end of a word where there is one."""
    if len(text) <= most + len("..."):
        return text
    words = re.match(r"(?s).*\S(?=\s)", text[: most + 1])
    return f"{words[0] if words and len(words[0]) > most // 2 else text[:most]}..."


def ending(text: str, most: int) -> str:
    """The end of what a program printed, from the start of a word."""
    return excerpt(text.strip()[::-1], most)[::-1]
