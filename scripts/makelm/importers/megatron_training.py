"""Megatron's flags for the model, the optimizer and the schedule."""

from makelm.importers.conversion import Section
from makelm.importers.options import Options, Value, derived
from makelm.importers.trainer_flags import carry_adam, read_precision
from makelm.importers.values import count, integer, number, one_of


def carry_model(flags: Options, entry: Section) -> None:
    model = entry.at("model")
    model.put("layers", flags.require("--num-layers", count))
    model.put("hidden_size", width := flags.require("--hidden-size", count))
    model.put("heads", heads := flags.require("--num-attention-heads", count))
    model.put("intermediate_size", flags.get_or("--ffn-hidden-size", count, 4 * width.value))
    model.put("max_positions", flags.require("--max-position-embeddings", count))
    if (
        channels := flags.get("--kv-channels", count)
    ) and channels.value * heads.value == width.value:
        channels.leave("It is hidden_size / heads, as in makelm.")
    multiple = flags.get_or("--make-vocab-size-divisible-by", count, 128)
    tensor = flags.get_or("--tensor-model-parallel-size", count, 1)
    model.put("vocab_multiple", multiple.value * tensor.value, multiple)
    model.put("init_std", flags.get_or("--init-method-std", number, 0.02))
    hidden = flags.get_or("--hidden-dropout", number, 0.1)
    attention = flags.get_or("--attention-dropout", number, 0.1)
    if hidden.value == attention.value:
        model.put("dropout", hidden, attention)
    else:
        model.put("config.attn_pdrop", attention)
        model.put("config.resid_pdrop", hidden)
        model.put("config.embd_pdrop", hidden)
    model.put("config.layer_norm_epsilon", flags.get("--layernorm-epsilon --norm-epsilon", number))


def carry_training(
    flags: Options, entry: Section, batch: Value[int], clipping: Value[float] | None
) -> None:
    """`clipping` is DeepSpeed's."""
    entry.put(
        "sequence_length", length := flags.require("--seq-length --encoder-seq-length", count)
    )
    entry.put("batch_size", batch)
    per_update = {"iters": 1, "samples": batch.value, "tokens": batch.value * length.value}
    _carry_budget(flags, entry, per_update)
    entry.put("learning_rate", flags.require("--lr", number))
    _carry_schedule(flags, entry.at("schedule"), per_update)
    _carry_optimizer(flags, entry.at("optimizer"))
    entry.put("weight_decay", flags.get_or("--weight-decay", number, 0.01))
    entry.put("clip_grad_norm", clipping or flags.get_or("--clip-grad", number, 1.0))
    flags.leave({"--clip-grad": "The DeepSpeed file's gradient_clipping counts."})
    entry.put("precision", read_precision(flags))
    entry.put("log_interval", flags.get_or("--log-interval", count, 100))
    entry.put("checkpoint_interval", flags.get("--save-interval", count))
    interval = flags.get_or("--eval-interval", integer, 1000)
    batches = flags.get_or("--eval-iters", integer, 100)
    if interval.value > 0:
        entry.put("eval_interval", interval)
    if batches.value > 0:
        entry.put("max_eval_examples", batches.value * batch.value, batches)
    flags.leave({"--eval-interval --eval-iters": "makelm always scores held-out text."})
    seed = flags.get_or("--seed", integer, 1234)
    entry.put("seeds", [seed.value], seed)


def _in_updates(flags: Options, prefix: str, per_update: dict[str, int]) -> list[Value[int]]:
    """The flags `prefix-tokens`, `-samples` and `-iters` that are set, in that order."""
    amounts = {unit: flags.get(f"{prefix}-{unit}", integer) for unit in reversed(per_update)}
    return [
        derived(max(1, amount.value // per_update[unit]), amount)
        for unit, amount in amounts.items()
        if amount and amount.value > 0
    ]


def _carry_budget(flags: Options, entry: Section, per_update: dict[str, int]) -> None:
    budgets = _in_updates(flags, "--train", per_update) or [flags.require("--train-iters", count)]
    entry.put("steps", min(budgets, key=lambda budget: budget.value))
    flags.leave({"--train-iters --train-samples --train-tokens": "Another limit comes first."})
    if len(budgets) > 1 and not _in_updates(flags, "--lr-decay", per_update):
        # The schedule then spans the iterations or samples, though the tokens end the run.
        entry.put("schedule.decay_steps", budgets[-1])


def _carry_schedule(flags: Options, schedule: Section, per_update: dict[str, int]) -> None:
    kinds = one_of("constant", "linear", "cosine")
    schedule.put("kind", flags.get_or("--lr-decay-style", kinds, "linear"))
    fraction = flags.get("--lr-warmup-fraction", number)
    warmups = _in_updates(flags, "--lr-warmup", per_update)
    if fraction and warmups:
        raise flags.file.error("give one warmup, not two.", fraction, warmups[0])
    if warmups:
        schedule.put("warmup_steps", warmups[0])
    else:
        schedule.put("warmup_fraction", fraction or flags.get_or("--lr-warmup-iters", integer, 0))
    schedule.put("decay_steps", next(iter(_in_updates(flags, "--lr-decay", per_update)), None))
    schedule.put("min_learning_rate", flags.get_or("--min-lr", number, 0.0))
    flags.leave({"--lr-warmup-* --lr-decay-*": "It is zero, or another flag overrides it."})


def _carry_optimizer(flags: Options, optimizer: Section) -> None:
    kind = flags.get_or("--optimizer", one_of("adam", "sgd"), "adam")
    if kind.value == "sgd":
        optimizer.put("kind", "sgd_momentum", kind)
        optimizer.put("momentum", flags.get_or("--sgd-momentum", number, 0.9))
    else:
        carry_adam(flags, optimizer, "--adam-eps", kind)
    flags.leave({"--adam-* --sgd-momentum": "It belongs to the optimizer that is not in use."})
