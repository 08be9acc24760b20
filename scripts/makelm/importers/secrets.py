"""Keeps secrets out of what an import writes and prints.

The first defence is elsewhere: of a setting that is not carried, only the name is ever shown.
"""

import re

SECRET = "A secret. makelm reads keys from the environment, and never from its files."

# `key` and `token` count only at the end: --num-key-value-heads is no secret.
_NAME = re.compile(
    r"secret|passw|credential|apikey|authorization|\b(auth|key|pass|pat|sas|token)( id| value)?$"
)
_IN_URL = re.compile(r"(?<=://)[^/\s]*@|(?<=[^\s?])\?\S*=\S*")


def is_secret(name: str) -> bool:
    """Whether a setting's name says that its value is a secret."""
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return bool(_NAME.search(" ".join(parts).lower()))


def without_credentials(written: str) -> str:
    """Without a URL's user, password and query."""
    return _IN_URL.sub("", written)
