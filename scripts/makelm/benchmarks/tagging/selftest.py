"""Tagged sentences for the self-test."""

from pathlib import Path

_SENTENCES = 13


def write_files(root: Path, text: Path) -> None:
    """Each sentence's second and third word are an entity: no more than the form is right."""
    tags = {1: "B-WHO", 2: "I-WHO"}
    blocks = (
        "".join(f"{word}\t{tags.get(index, 'O')}\n" for index, word in enumerate(line.split()))
        for line in text.read_text(encoding="utf-8").splitlines()[:_SENTENCES]
    )
    (root / "tagged.conll").write_text("\n".join(blocks), encoding="utf-8")
