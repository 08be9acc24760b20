"""Flags that Megatron, Optimus and Hugging Face's `Trainer` spell alike."""

from makelm.importers.conversion import Section
from makelm.importers.options import Options, Value, derived
from makelm.importers.values import count, integer, number, switch


def read_precision(flags: Options) -> Value[str]:
    halves = {name: flags.get(f"--{name}", switch) for name in ("bf16", "fp16")}
    chosen = [name for name, flag in halves.items() if flag and flag.value]
    if len(chosen) > 1:
        raise flags.file.error("choose one precision.", *halves.values())
    return derived(chosen[0] if chosen else "fp32", *halves.values())


def carry_adam(flags: Options, optimizer: Section, eps: str, choice: Value[str] | None) -> None:
    """`eps` is that flag's name, and `choice` the flag that chose Adam."""
    betas = flags.get_or("--adam_beta1", number, 0.9), flags.get_or("--adam_beta2", number, 0.999)
    optimizer.put("kind", "adamw", choice)
    optimizer.put("betas", [beta.value for beta in betas], *betas)
    optimizer.put("eps", flags.get_or(eps, number, 1e-8))


def carry_trainer(
    flags: Options, entry: Section, *, micro: Value[int], processes: Value[int], epochs: float
) -> None:
    """Batch, budget, rate and seed. `epochs` is the tool's default."""
    accumulation = flags.get_or("--gradient_accumulation_steps", count, 1)
    size = micro.value * accumulation.value * processes.value
    entry.put("batch_size", size, micro, accumulation, processes)
    if (steps := flags.get("--max_steps", integer)) and steps.value > 0:
        entry.put("steps", steps)
    else:
        entry.put("epochs", flags.get_or("--num_train_epochs", number, epochs), steps)
    flags.leave({"--num_train_epochs": "--max_steps overrides it."})
    entry.put("learning_rate", flags.get_or("--learning_rate", number, 5e-5))
    entry.put("weight_decay", flags.get_or("--weight_decay", number, 0.0))
    entry.put("clip_grad_norm", flags.get_or("--max_grad_norm", number, 1.0))
    entry.put("precision", read_precision(flags))
    seed = flags.get_or("--seed", integer, 42)
    entry.put("seeds", [seed.value], seed)
    for name, field in (
        ("--logging_steps", "log_interval"),
        ("--save_steps", "checkpoint_interval"),
    ):
        if (interval := flags.get(name, number)) and interval.value >= 1:
            entry.put(field, int(interval.value), interval)
    flags.leave({"--logging_steps --save_steps": "makelm picks its own interval."})
