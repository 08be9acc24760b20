"""Parses a job file in YAML or JSON, keeping each value's line."""

import json
from pathlib import Path

from makelm.config.document import Document, parse_document
from makelm.errors import UserError


def parse_job_file(path: Path, text: str) -> Document:
    try:
        # JSON is YAML, but for its tabs.
        json.loads(text)
        text = text.replace("\t", " ")
    except json.JSONDecodeError as error:
        if path.suffix.lower() == ".json":
            raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}: a value is too long or too deeply nested. Simplify it.") from None
    return parse_document(path, text)
