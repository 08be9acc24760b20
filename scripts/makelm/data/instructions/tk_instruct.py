"""The parts of Tk-Instruct's prompt that a tuned model expects. Every space here matters."""

import string


def definition_text(definition: str) -> str:
    return f"Definition: {closed(definition)}\n\n"


def query_text(given: str) -> str:
    return f"Now complete the following example -\nInput: {closed(given)}\nOutput: "


def closed(text: str) -> str:
    text = text.strip()
    return text if text.endswith(tuple(string.punctuation)) else f"{text}."
