"""Writes YAML that `document.py` reads back as the same values."""

import re
from typing import Any

import yaml

from makelm.study.placeholders import find_placeholders

# PyYAML leaves text such as 1e5 bare, which YAML 1.2 reads as a number.
_LIKE_A_NUMBER = re.compile(r"[-+.\d][-+.\d_eE]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _LIKE_A_NUMBER.fullmatch(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def represent_items(self, items: list[Any]) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict | list) for item in items)
        # A placeholder gets a line of its own.
        in_one_line = is_flat and not any(find_placeholders(items))
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=in_one_line)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def to_yaml(data: dict[str, Any], width: int = 10_000) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=width)
