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
            with torch.device(device):
                twin = type(model)._from_config(copy.deepcopy(model.config)).eval()
                ids = torch.arange(length)[None] % 4 + 4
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
    # A gradient is exactly zero where nothing flows, while outputs may differ by rounding.
    embedded: list[Tensor] = []

    def keep(_: nn.Module, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep), torch.enable_grad():
        logits = logits_of(model, input_ids=torch.arange(4, 8, device=model.device)[None])
        (slopes,) = torch.autograd.grad(logits[0, 0].logsumexp(-1), embedded[0])
    model.train(was_training)
    if slopes.flatten(0, -2)[1:].any():
        raise UserError(
            f"this '{model.config.model_type}' model sees the tokens that it is to predict, "
            "so it is not a causal LM. Use a decoder, such as 'gpt2' or 'llama'."
        )
