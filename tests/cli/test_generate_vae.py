"""`makelm generate` with a VAE that knows its corpus by heart."""

import pytest
import torch
from support.vaes import KNOWN, trained_vaes

from makelm.cli.main import main
from makelm.models.vae.writing import analogy, interpolate

FIRST, SECOND = KNOWN[:2]


@pytest.fixture
def generate(tmp_path_factory, capsys):
    folder = trained_vaes(tmp_path_factory.getbasetemp()).model("vae-kl.beta=0")

    def run(*arguments, expect=0):
        capsys.readouterr()
        assert main(["generate", str(folder), *map(str, arguments)]) == expect
        printed = capsys.readouterr()
        return printed.err if expect else printed.out.splitlines()

    return run


def test_latents_move_as_in_optimus():
    first, last = torch.tensor([0.0, 4]), torch.tensor([8.0, 0])
    assert interpolate(first, last, 3).tolist() == [[0, 4], [2, 3], [4, 2], [6, 1], [8, 0]]
    assert analogy(first, last, torch.ones(1, 2), 0.5).tolist() == [[5, -1]]


def test_sentences_are_reconstructed_up_to_the_length_limit(generate):
    assert generate(*KNOWN) == KNOWN
    (start,) = generate(FIRST, "--max-new-tokens", 2)
    assert FIRST.startswith(start)
    assert 1 <= len(start.split()) <= 2


def test_an_interpolation_has_both_ends_and_ten_sentences_between(generate):
    lines = generate(FIRST, SECOND, "--mode", "interpolate")
    assert (len(lines), lines[0], lines[-1]) == (12, FIRST, SECOND)


def test_an_analogy_moves_its_input_by_the_degree(generate):
    assert generate(FIRST, SECOND, FIRST, "--mode", "analogy") == [SECOND]
    assert generate(FIRST, SECOND, FIRST, "--mode", "analogy", "--degree", 0) == [FIRST]


def test_samples_follow_the_seed_and_top_k(generate):
    hot = ("--count", 3, "--temperature", 3)
    assert len(generate(*hot)) == 3
    assert generate(*hot) == generate(*hot) != generate(*hot, "--seed", 1)
    assert generate(*hot, "--top-k", 1) == generate("--count", 3) != generate(*hot)
    assert generate(*hot, "--top-p", 1e-6) == generate("--count", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FIRST, "--mode", "interpolate"), "takes two sentences, not 1"),
        ((FIRST, "--degree", 2), "has no use for --degree"),
        ((" ",), "one of the sentences is empty"),
        (("--count", 0), "Use 1 or more"),
        (("a dog " * 40,), "the model takes 30"),
    ],
)
def test_bad_arguments_are_refused_with_the_cure(generate, arguments, message):
    assert message in generate(*arguments, expect=2)
