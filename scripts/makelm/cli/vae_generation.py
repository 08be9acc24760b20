"""`makelm generate` for a sentence VAE: reconstruct, sample, interpolate, or draw an analogy."""

import argparse
import math
from pathlib import Path

from makelm.errors import UserError
from makelm.planning.vae_models import is_whole_vae

# For each mode: the least and the most sentences, what they are, and the flag that it uses.
_MODES = {
    "reconstruct": (1, math.inf, "one sentence or more", None),
    "sample": (0, 0, "no sentence", "count"),
    "interpolate": (2, 2, "two sentences", "count"),
    "analogy": (3, math.inf, "a source, a target, and one input or more", "degree"),
}
_DEFAULT_COUNT = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for a VAE").add_argument
    add(
        "--mode",
        choices=list(_MODES),
        help="reconstruct each PROMPT (the default); sample from the prior (the default without "
        "one); interpolate between two; or, given SOURCE TARGET INPUT..., move each input as "
        "source moves to target",
    )
    add(
        "--count",
        type=int,
        metavar="N",
        help=f"sentences to sample, or to put between the two ends (default: {_DEFAULT_COUNT})",
    )
    add("--degree", type=float, help="how far an analogy moves its inputs (default: 1)")


def refuse_vae_flags(arguments: argparse.Namespace) -> None:
    for name in ("mode", "count", "degree"):
        if getattr(arguments, name) is not None:
            raise UserError(f"--{name} is for a VAE, and {arguments.model} is not one. Remove it.")


def generate(arguments: argparse.Namespace) -> None:
    """Prints a line for each sentence."""
    folder, texts = Path(arguments.model), list(arguments.prompts or [])
    mode = arguments.mode or ("reconstruct" if texts else "sample")
    _check(arguments, mode, texts)
    try:
        is_whole_vae(folder)
    except UserError as error:
        raise UserError(f"{folder}: {error}") from None

    import torch

    from makelm.models.vae import writing
    from makelm.models.vae.folders import load_tokenizers, load_vae

    vae = load_vae(folder).to("cuda" if torch.cuda.is_available() else "cpu")
    writer = writing.Writer(vae, load_tokenizers(folder))
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    decoding, count = writing.Decoding(**given), arguments.count or _DEFAULT_COUNT
    if mode == "sample":
        latents = writing.from_prior(count, vae.latent_size, decoding.seed)
    else:
        latents = writer.encode(texts)
    if mode == "interpolate":
        latents = writing.interpolate(latents[0], latents[1], count)
    if mode == "analogy":
        degree = 1.0 if arguments.degree is None else arguments.degree
        latents = writing.analogy(latents[0], latents[1], latents[2:], degree)
    for text in writer.decode(latents, decoding):
        print(" ".join(text.splitlines()))


def _check(arguments: argparse.Namespace, mode: str, texts: list[str]) -> None:
    least, most, wanted, flag = _MODES[mode]
    if not least <= len(texts) <= most:
        raise UserError(f"--mode {mode} takes {wanted}, not {len(texts)}. Quote each sentence.")
    if not all(text.strip() for text in texts):
        raise UserError("one of the sentences is empty. Remove it.")
    for name in ("count", "degree"):
        if name != flag and getattr(arguments, name) is not None:
            raise UserError(f"--mode {mode} has no use for --{name}. Remove it, or set --mode.")
    if arguments.count is not None and arguments.count < 1:
        raise UserError(f"--count is {arguments.count}. Use 1 or more.")
    if not math.isfinite(arguments.degree or 0):
        raise UserError(f"--degree is {arguments.degree}. Use a number such as 1.")
