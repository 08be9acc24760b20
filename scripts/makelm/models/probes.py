"""What can be found out about any language model by running it."""

import copy
import inspect
import re
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from makelm.errors import UserError
from makelm.models.fast_paths import has_own_code
from makelm.planning.flops import Flops

LARGEST_REAL_TRIAL = 200e6
"""In parameters."""
_FIRST_ORDINARY = 4
"""Lower token ids may be special."""
_GRADIENT_ROUNDING, _LOGIT_ROUNDING = 1e-5, 1e-3
"""The shares up to which an effect of later tokens is rounding, as that of an FFT is."""
_SHORT_ROW, _LONG_ROW = 16, 256


def logits_of(model: Any, **inputs: Any) -> Tensor:
    """A causal LM's, without a cache, of which a user's `forward` may know nothing."""
    takes = inspect.signature(model.forward).parameters if has_own_code(model) else {}
    if not takes or "use_cache" in takes or any(p.kind is p.VAR_KEYWORD for p in takes.values()):
        inputs["use_cache"] = False
    logits: Tensor = model(**inputs).logits
    return logits


def count_flops(model: Any, length: int) -> Flops | None:
    """Of the model's own forward pass, on a copy without weights, or with them if it needs real
    values. None if it can't be run so, or uses a kernel whose operations aren't known."""
    is_small = model.num_parameters() <= LARGEST_REAL_TRIAL
    for device in ("meta", "cpu") if is_small else ("meta",):
        with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
            # Where a router decides the work, it needs varied tokens, and the same in every run.
            torch.default_generator.manual_seed(0)
            with torch.device(device):
                twin = type(model)._from_config(copy.deepcopy(model.config)).eval()
                ids = _random_ids(twin, length)
            # transformers looks at no values where tensors are fake.
            mode = FakeTensorMode(allow_non_fake_inputs=True) if device == "meta" else nullcontext()
            counter, watch = FlopCounterMode(display=False), _UncountedKernels()  # type: ignore[no-untyped-call]
            with mode, sdpa_kernel(SDPBackend.MATH), counter, watch:
                twin(input_ids=ids.clone())
            output = twin.get_output_embeddings()
            head = 0 if output is None else 2 * output.weight.numel()
            return None if watch.found else Flops(counter.get_total_flops() / length - head, head)
    return None


class _UncountedKernels(TorchDispatchMode):  # type: ignore[no-untyped-call]
    found = False

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket
        if name not in flop_registry and re.search(r"mm$|mm_|attention|rnn|linear|fft", str(name)):
            self.found = True
        return func(*args, **(kwargs or {}))


def refuse_looking_ahead(model: Any) -> None:
    """transformers also loads encoders as causal LMs, and their loss would look splendid."""
    was_training = model.training
    model.eval()
    leaks = _gradient_leaks(model, torch.arange(4, 8, device=model.device)[None], 1)
    model.train(was_training)
    if leaks:
        raise UserError(
            f"this '{model.config.model_type}' model sees the tokens that it is to predict, "
            "so it is not a causal LM. Use a decoder, such as 'gpt2' or 'llama'."
        )


def search_for_looking_ahead(model: Any, length: int) -> None:
    """The thorough check, for a user's class on the CPU. It spoils the weights and the RNG."""
    model.eval()
    torch.default_generator.manual_seed(0)
    for weight in model.parameters():
        # A projection or a gate that starts at zero would hide all that lies behind it.
        if weight.is_floating_point() and (weight.abs() < 1e-3).all():
            weight.data += 0.1 * torch.randn_like(weight)
    # Pooling and chunks leak only at some positions.
    short, long = min(length, _SHORT_ROW), min(length, _LONG_ROW)
    cases = [(short, cut) for cut in range(1, short // 2 + 1)] + [(long, max(1, long - 3))]
    for size, cut in cases if length > 1 else ():
        # Twice, since rounding may once tip a router's choice.
        if _gradient_leaks(model, _random_ids(model, size), cut) or all(
            _logits_leak(model, size, cut) for _ in range(2)
        ):
            raise UserError(
                f"{type(model).__name__} sees the tokens that it is to predict: in eval mode, the "
                f"logits up to position {cut - 1} of {size} depend on later ones. Check its masks, "
                "and any pooling, normalisation or routing across positions."
            )


def _random_ids(model: Any, length: int) -> Tensor:
    return torch.randint(_FIRST_ORDINARY, model.config.get_text_config().vocab_size, (1, length))


@torch.no_grad()
def _logits_leak(model: Any, length: int, cut: int) -> bool:
    """Finds what no gradient shows, such as a choice among the positions."""
    ids = _random_ids(model, length)
    changed = torch.cat([ids[:, :cut], _random_ids(model, length - cut)], 1)
    with torch.random.fork_rng(devices=[]):
        before = logits_of(model, input_ids=ids)
    gaps = (logits_of(model, input_ids=changed) - before)[0].abs()
    return bool(gaps[:cut].max() > _LOGIT_ROUNDING * gaps.max())


def _gradient_leaks(model: Any, ids: Tensor, cut: int) -> bool:
    """Whether the logits before position `cut` depend on the embeddings from there on."""
    embedded: list[Tensor] = []

    def keep(_: nn.Module, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep), torch.enable_grad():
        logits = logits_of(model, input_ids=ids)
        (slopes,) = torch.autograd.grad(logits[0, :cut].logsumexp(-1).sum(), embedded[0])
    sizes = slopes.flatten(0, -2).float().abs()
    return bool(sizes[cut:].max() > _GRADIENT_ROUNDING * sizes.max())
