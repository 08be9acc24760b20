"""The JSON schema and the reference page, both made from the settings classes."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from makelm.config.schema import FanOut, Study
from makelm.config.settings import Settings
from makelm.config.validation import models_in
from makelm.planning.specs import SELECTORS, sections_of

_LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"string": "text", "boolean": "true or false", "object": "group", "array": "list"}


def study_schema() -> dict[str, Any]:
    """For editors. It is wider than the real check, which sees an entry with its axes applied."""
    entries = {
        section: [spec.settings for spec in sections_of(section).values()] for section in SELECTORS
    }
    roots: list[type[BaseModel]] = [Study, FanOut]
    roots += (model for models in entries.values() for model in models)
    references, schema = models_json_schema([(model, "validation") for model in roots])
    definitions = schema["$defs"]

    def definition(model: type[BaseModel]) -> dict[str, Any]:
        return dict(definitions[references[model, "validation"]["$ref"].rpartition("/")[2]])

    short = {
        model.__name__
        for root in roots
        for model in _nested(root)
        if getattr(model, "shorthand", None)
    }
    for name, group in definitions.items():
        group.pop("required", None)
        group["patternProperties"] = {r"\.": {}}
        for field, rule in group.get("properties", {}).items():
            group["properties"][field] = _as_people_write(rule)
        if name.rpartition("__")[2] in short:
            group["type"] = ["object", "string"]
    study = definition(Study)
    for section, models in entries.items():
        shared = definition(FanOut)["properties"]
        choices = [
            definition(model)
            | {
                "properties": definition(model)["properties"] | shared,
                "required": [SELECTORS[section]],
            }
            for model in models
        ]
        study["properties"][section] = {
            "type": "object",
            "additionalProperties": {"anyOf": choices},
        }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **study,
        "$defs": definitions,
    }


def _as_people_write(rule: dict[str, Any]) -> dict[str, Any]:
    """A single value where a list is expected, and 1e-3, which YAML 1.1 parsers read as text."""
    if "anyOf" in rule:
        return rule | {"anyOf": [_as_people_write(choice) for choice in rule["anyOf"]]}
    if rule.get("type") == "array" and "items" in rule:
        return {"anyOf": [rule, rule["items"]], "description": rule.get("description", "")}
    return rule | {"type": ["number", "string"]} if rule.get("type") == "number" else rule


def _nested(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    yield model
    for field in model.model_fields.values():
        for inner in models_in(field.annotation):
            yield from _nested(inner)


def reference_page(profile: type[Settings]) -> str:
    sections: dict[str, type[BaseModel]] = {"The study file": Study, "Every entry": FanOut}
    for section, selector in SELECTORS.items():
        for name, spec in sections_of(section).items():
            sections[f"`{section}` with `{selector}: {name}`"] = spec.settings
    sections["A profile's `makelm.yaml`"] = profile
    lines = ["# Reference of settings", "", "Made from the settings classes by `make reference`."]
    for title, model in sections.items():
        schema = model.model_json_schema()
        lines += [
            "",
            f"## {title}",
            "",
            "| Key | Value | Default | Meaning |",
            "| --- | --- | --- | --- |",
        ]
        lines += _rows(schema, schema.get("$defs", {}), "")
    return "\n".join(lines) + "\n"


def _rows(group: dict[str, Any], definitions: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, rule in group["properties"].items():
        choices = [choice for choice in rule.get("anyOf", [rule]) if choice.get("type") != "null"]
        default = "required" if name in group.get("required", ()) else ""
        if rule.get("default") is not None:
            default = f"`{json.dumps(rule['default']).strip(chr(34))}`"
        meaning = " ".join(rule.get("description", "").split()).replace("|", "\\|")
        kinds = " or ".join(dict.fromkeys(map(_kind_of, choices)))
        yield f"| `{prefix}{name}` | {kinds} | {default} | {meaning} |"
        for choice in choices:
            named = [
                *choice.get("patternProperties", {}).values(),
                choice.get("additionalProperties"),
            ]
            inner = [
                (choice, "."),
                (choice.get("items"), "[]."),
                *((value, ".NAME.") for value in named),
            ]
            for value, joint in inner:
                if isinstance(value, dict) and "$ref" in value:
                    nested = definitions[value["$ref"].rpartition("/")[2]]
                    yield from _rows(nested, definitions, f"{prefix}{name}{joint}")


def _kind_of(rule: dict[str, Any]) -> str:
    if "enum" in rule or "const" in rule:
        return ", ".join(f"`{value}`" for value in rule.get("enum") or [rule["const"]])
    limits = [f"{sign} {rule[name]:,.10g}" for name, sign in _LIMITS.items() if name in rule]
    kind = rule.get("type", "group" if "$ref" in rule else "any")
    return f"{_TYPES.get(kind, kind)} {', '.join(limits)}".strip()
