"""Checks one conversation. A `ValueError` says what is wrong with it."""

import json
from typing import Any

_ROLES = ("system", "user", "assistant", "tool")


def read_messages(written: Any) -> list[dict[str, Any]]:
    """The messages up to the last answer, since nothing is learnt from later ones."""
    listed = _as_list(written, "messages")
    messages = [_message(number, message) for number, message in enumerate(listed, 1)]
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if len(messages) < 2:
        raise ValueError("no 'assistant' message answers another one. Add one, or remove the row.")
    return messages


def read_tools(written: Any) -> list[Any] | None:
    return _as_list(written, "tools") if written else None


def _as_list(written: Any, name: str) -> list[Any]:
    """In a spreadsheet's cell a list is JSON text."""
    try:
        value = json.loads(written) if isinstance(written, str) else written
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise ValueError(f"'{name}' must be a list of objects. Write it as JSON.")
    return value


def _message(number: int, written: Any) -> dict[str, Any]:
    given = written if isinstance(written, dict) else {}
    # Parquet gives every message the fields of all others, as nulls.
    fields = {name.lower(): value for name, value in given.items() if value is not None}
    role, content = str(fields.get("role", "")).strip().lower(), fields.get("content", "")
    if role not in _ROLES:
        raise ValueError(f"message {number} needs a 'role', one of {', '.join(_ROLES)}.")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if type(content) not in (str, int):
        raise ValueError(f"message {number} needs a text as its 'content'.")
    if not (str(content).strip() or fields.get("tool_calls") or role == "system"):
        raise ValueError(f"message {number} has no 'content'. Fill it in, or remove the message.")
    return {**fields, "role": role, "content": str(content)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
