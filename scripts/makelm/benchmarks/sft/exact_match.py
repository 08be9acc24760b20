"""When an answer to a user's own prompt counts as the same as the reference."""

import re
import unicodedata

_CLOSING_STOP = re.compile(r"(?<=[^.\s])[.。]$")


def comparable(answer: str) -> str:
    """Without case, extra spaces and a closing full stop. Signs, digits and symbols all stay."""
    return _CLOSING_STOP.sub("", " ".join(unicodedata.normalize("NFC", answer).lower().split()))
