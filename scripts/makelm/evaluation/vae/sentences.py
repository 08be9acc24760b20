"""Chooses the sentences that a VAE is scored on, from their text alone."""

from collections import Counter
from collections.abc import Iterator

import xxhash

from makelm.data.corpus.documents import Reading, keep_usable
from makelm.data.corpus.pieces import corpus_files, plan_pieces
from makelm.store.context import StepContext
from makelm.study.vae_settings import VaeScoring
from makelm.training.sampling import spread


def choose_sentences(context: StepContext, settings: VaeScoring) -> tuple[list[str], Counter[str]]:
    """The sentences in the corpus's order, and how many the dataset's settings dropped."""
    dropped: Counter[str] = Counter()
    count = sum(1 for _ in _read(context, settings, dropped))
    wanted = set(spread(count, settings.max_examples or count))
    texts = enumerate(_read(context, settings, Counter()))
    return [text for index, text in texts if index in wanted], dropped


def _read(context: StepContext, settings: VaeScoring, dropped: Counter[str]) -> Iterator[str]:
    reading = Reading.from_settings(context.settings)
    limit = int((settings.holdout_fraction or 1) * 2**64)
    seen: set[int] = set()
    for piece in plan_pieces(corpus_files(context, "corpus"), reading):
        for text in keep_usable(piece.documents(reading), reading, dropped):
            # The hash by which preprocessing holds documents out and finds duplicates.
            digest = xxhash.xxh3_128_intdigest(text.encode())
            if digest in seen:
                dropped["duplicate"] += 1
            elif digest >> 64 < limit:
                if context.settings["deduplicate"]:
                    seen.add(digest)
                yield text.strip()
