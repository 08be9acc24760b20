"""Turns requests into the sequences that each kind of model reads, sharing what can be shared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from makelm.errors import UserError
from makelm.spelling import quoted

Ids = list[int]

# A tree's attention grows with its square, and a new tree reads the shared tokens again.
_SMALLEST_TREE, _LARGEST_TREE, _TREE_TO_SHARED = 192, 1536, 16


class Request(NamedTuple):
    context: Ids
    continuation: Ids


class Target(NamedTuple):
    position: int
    """Where in its pass the token is predicted."""
    token: int
    request: int


@dataclass
class Pass:
    """One row of a batch."""

    ids: Ids
    targets: list[Target] = field(default_factory=list)
    depths: Ids = field(default_factory=list)
    """Of a prefix tree in depth-first order: each token's position in its own text."""
    branches: list[Ids] = field(default_factory=list)
    """What an encoder-decoder's decoder reads. Their positions count through all of them."""

    def __len__(self) -> int:
        return len(self.ids) + sum(map(len, self.branches))


def at_last_word(context: str, continuation: str) -> tuple[str, str]:
    """White space at the context's end is scored with the continuation, whose token it begins."""
    bare = context.rstrip()
    return bare, context[len(bare) :] + continuation


def encode(
    tokenizer: Any, pairs: Sequence[tuple[str, str]], *, apart: bool = False
) -> list[Request]:
    """Without special tokens. A continuation gets the tokens that it has after its context.

    With `apart` it is tokenized alone, for a decoder of its own.
    """
    split = [at_last_word(*pair) for pair in pairs]
    contexts = list(dict.fromkeys(context for context, _ in split))
    known = dict(zip(contexts, _tokenize(tokenizer, contexts), strict=True))
    wholes = _tokenize(tokenizer, [rest if apart else context + rest for context, rest in split])
    requests = []
    for (context, rest), whole in zip(split, wholes, strict=True):
        before = known[context]
        if apart:
            ids = whole
        elif whole[: len(before)] == before:
            ids = whole[len(before) :]
        else:  # A token spans the boundary, and cutting by count would score another text.
            ids = _within_word(tokenizer, rest)
        if not ids and tokenizer.unk_token_id is None:
            raise UserError(f"the tokenizer makes no token of {quoted(rest)}. Remove that row.")
        requests.append(Request(before, ids or [tokenizer.unk_token_id]))
    return requests


def _within_word(tokenizer: Any, text: str) -> Ids:
    """Its tokens after a character that it doesn't merge with. Given it alone, SentencePiece and
    WordPiece would begin a new word."""
    for anchor in ("0", "q"):
        before, whole = _tokenize(tokenizer, [anchor, anchor + text])
        if whole[: len(before)] == before and len(whole) > len(before):
            return whole[len(before) :]
    return _tokenize(tokenizer, [text])[0]


def _tokenize(tokenizer: Any, texts: list[str]) -> list[Ids]:
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return list(encoded["input_ids"])


def causal_passes(
    requests: Sequence[Request], limit: int, virtual: Ids, *, as_trees: bool
) -> list[Pass]:
    """Sorted, texts with one beginning are neighbours, and a tree holds that beginning once.

    Without trees, a text shares only a pass that it is the beginning of, as one-token choices do.
    """
    windows = sorted(
        (virtual + ids, scored, index)
        for index, request in enumerate(requests)
        for ids, scored in _windows(request, limit)
    )
    passes: list[Pass] = []
    previous: Ids = []
    path: Ids = []  # Where the previous text's tokens are in the pass.
    for whole, scored, index in windows:
        ids = whole[:-1]
        shared = _shared_length(previous, ids)
        if as_trees:
            enough = min(max(_SMALLEST_TREE, _TREE_TO_SHARED * shared), shared + _LARGEST_TREE)
            joins = bool(passes) and len(passes[-1].ids) < enough
        else:
            joins = bool(passes) and shared == len(previous)
        if not joins:
            passes.append(Pass([]))
            shared = 0
        tree = passes[-1]
        path[shared:] = range(len(tree.ids), len(tree.ids) + len(ids) - shared)
        tree.ids += ids[shared:]
        tree.depths += range(shared, len(ids))
        pairs = zip(path[-scored:], whole[-scored:], strict=True)
        tree.targets += [Target(position, token, index) for position, token in pairs]
        previous = ids
    return passes


def _windows(request: Request, limit: int) -> Iterator[tuple[Ids, int]]:
    """Texts, each with how many of its last tokens are scored. A context loses its beginning, and a
    continuation that is itself too long goes through half a window at a time."""
    whole, size = request.context + request.continuation, len(request.continuation)
    stride = size if size <= limit else max(1, limit // 2)
    for start in range(len(request.context), len(whole), stride):
        end = min(start + stride, len(whole))
        yield whole[max(0, end - limit - 1) : end], end - start


def _shared_length(first: Ids, second: Ids) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def masked_passes(requests: Sequence[Request], limit: int, before: Ids, after: Ids) -> list[Pass]:
    """One for each token of a continuation, which is masked once the batch is made."""
    passes, room = [], limit - len(before) - len(after)
    for index, request in enumerate(requests):
        whole = request.context + request.continuation
        framed: dict[int, Ids] = {}
        for place in range(len(request.context), len(whole)):
            first = max(0, len(whole) - room)
            if len(request.continuation) > room:
                first = min(first, max(0, place - room // 2))
            if first not in framed:
                framed[first] = before + whole[first : first + room] + after
            target = Target(len(before) + place - first, whole[place], index)
            passes.append(Pass(framed[first], [target]))
    return passes


def seq2seq_passes(requests: Sequence[Request], limit: int, virtual: Ids, start: int) -> list[Pass]:
    """One for each context, with a branch for each of its continuations."""
    passes: dict[tuple[int, ...], Pass] = {}
    for index, (context, continuation) in enumerate(requests):
        ids = virtual + context[-limit:]
        # Requests without a context have nothing to share, and would make one huge pass.
        own = passes.setdefault((*ids, index if len(context) <= 2 else -1), Pass(ids))
        first = len(own.targets)
        own.branches.append([start, *continuation[:-1]])
        own.targets += [Target(first + at, token, index) for at, token in enumerate(continuation)]
    return list(passes.values())
