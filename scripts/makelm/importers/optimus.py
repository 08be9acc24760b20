"""The flags of Optimus's training scripts, with their defaults."""

from makelm.importers.conversion import STORE, Conversion, Section, to_fill_in
from makelm.importers.hub_names import find_model, hub_name
from makelm.importers.options import Options, Value, derived
from makelm.importers.trainer_flags import carry_adam, carry_trainer
from makelm.importers.values import count, integer, number, one_of, path, switch, text

# The pretraining scripts read Wikipedia's sentences, filtered to these sizes beforehand.
_FILTERED_WORDS, _FILTERED_TOKENS = 63, 256
_LONGEST_BLOCK = 510
_HOLDOUT = 0.001
_HALVES = {"encoder": ("bert", "bert-base-cased"), "decoder": ("gpt2", "gpt2")}
_HARMLESS = {
    "--output_dir --overwrite_* --cache_dir --ExpName --save_bert_gpt_init": STORE,
    "--use_philly --local_rank --world-size --dist-* --port --server_*": (
        "makelm starts the processes itself."
    ),
    "--per_gpu_eval_batch_size": "makelm's scores are the same at any batch size.",
    "--fb_mode": "Optimus overwrites it at every step. Free bits apply wherever beta is above 0.",
    "--fp16_opt_level": "makelm uses PyTorch's own mixed precision.",
    "--evaluate_during_training": "makelm always scores held-out sentences during training.",
    "--train_data_file": "It has no effect without --do_train.",
    "--eval_data_file": "It has no effect without --do_eval.",
    "--gloabl_step_eval --eval_all_checkpoints --checkpoint_dir": "The final model is scored.",
    "--mlm_probability": "It has no effect without --mlm.",
}
_CHANGING = {
    "--use_deterministic_connect": (
        "makelm always learns the posterior's variance. For no KL term, set `kl.beta: 0`."
    ),
    "--mlm": "makelm's VAE doesn't mask the encoder's input.",
    "--do_lower_case --*coder_tokenizer_name --*coder_config_name": (
        "Each half takes its tokenizer and config, as they are, from its checkpoint."
    ),
    "--do_eval_rec": "`makelm generate` reconstructs sentences.",
}


def carry_optimus(
    job: Conversion, script: Value[str], flags: Options, gpus: Value[int], resources: Section
) -> None:
    pretraining = "pretraining" in script.value
    trains = flags.get("--do_train", switch)
    scores = flags.get("--do_eval", switch)
    if not (trains or scores):
        raise job.file.error("the job has neither --do_train nor --do_eval. Add one.")
    entry = job.study.at("pretrain", "optimus") if trains else Section.scratch()
    entry.put("objective", "vae", script, trains)
    if trains:
        entry.put("corpus", _corpus(job, flags, "train", pretraining=pretraining))
    entry.put("holdout_fraction", _HOLDOUT)
    _carry_model(job, flags, entry)
    limit = flags.get_or("--max_seq_length", count, 512)
    entry.put("sequence_length", min(limit.value, _FILTERED_TOKENS if pretraining else 512), limit)
    micro = flags.get_or("--per_gpu_train_batch_size", count, 4)
    carry_trainer(flags, entry, micro=micro, processes=gpus, epochs=1.0)
    if (epochs := flags.get("--num_train_epochs", number)) and not epochs.value.is_integer():
        job.differs("A fraction of an epoch counts. Optimus rounds --num_train_epochs down.")
    carry_adam(flags, entry.at("optimizer"), "--adam_epsilon", None)
    entry.put("schedule.kind", "linear")
    entry.put("schedule.warmup_steps", flags.get_or("--warmup_steps", integer, 0))
    _carry_kl(job, flags, entry.at("kl"), script)
    entry.put("length_weighting", flags.get_or("--length_weighted_loss", switch, False))
    if trains:
        resources.put("micro_batch_size", micro)
        job.differs(f"{_HOLDOUT:.1%} of the sentences are held out, for a validation loss.")
    else:
        entry.withdraw("Without --do_train nothing is trained.")
    if trains and pretraining:
        job.differs(
            "The learning rate decays over the whole run. Optimus sizes the decay from its first "
            "data file, and trains on the others at a rate of zero."
        )
    if scores:
        scoring = job.study.at("evaluate", "latent")
        scoring.put("benchmark", "vae", scores, script)
        held_out = _corpus(job, flags, "eval", pretraining=False)
        scoring.put("dataset", held_out.value[0], held_out)
        scoring.put("models", ["optimus" if trains else _saved_vae(flags).value])
        scoring.put("importance_samples", 100)
        job.differs("Optimus's perplexity counts the start marker: compare `perplexity_with_bos`.")
    flags.leave(_HARMLESS)
    flags.leave(_CHANGING, matters=True)


def _corpus(job: Conversion, flags: Options, part: str, *, pretraining: bool) -> Value[list[str]]:
    label = flags.get("--dataset", text)
    name = job.new_name("datasets", f"{label.value if label else 'sentences'}_{part}")
    dataset = job.study.at("datasets", name)
    old = flags.require(f"--{part}_data_file", path)
    block = flags.get_or("--block_size", integer, -1)
    words = min(block.value, _LONGEST_BLOCK) if block.value > 0 else _LONGEST_BLOCK
    if pretraining:
        dataset.put("path", to_fill_in("a file or folder of text, not Optimus's token ids", old))
        job.differs(
            f"Optimus read sentences of at most {_FILTERED_WORDS} words and {_FILTERED_TOKENS} "
            "tokens, filtered beforehand. makelm splits and filters the text itself."
        )
    elif label and label.value.lower() == "yelp":
        dataset.put("path", to_fill_in("a file with a sentence on each line, and no labels", old))
    else:
        dataset.put("path", job.path(old, "a file with a sentence on each line"))
    dataset.put("documents", "sentences" if pretraining else "lines")
    dataset.put("max_words", min(words, _FILTERED_WORDS) if pretraining else words, block)
    return derived([name], label)


def _saved_vae(flags: Options) -> Value[str]:
    wanted = "the folder of a VAE that makelm trained; Optimus's own checkpoints don't load"
    return to_fill_in(wanted, flags.get("--checkpoint_dir", path))


def _carry_model(job: Conversion, flags: Options, entry: Section) -> None:
    model = entry.at("model")
    if resumes := flags.get("--use_pretrained_model", switch):
        model.put("checkpoint", _saved_vae(flags), resumes)
        flags.leave({"--*coder_model_* --latent_*": "The checkpoint has its own."})
        return
    from_scratch = flags.get("--use_random_weight", switch)
    for half, (kind, usual) in _HALVES.items():
        given_kind = flags.get(f"--{half}_model_type", one_of(kind))
        old = flags.get_or(f"--{half}_model_name_or_path", path, usual)
        found = find_model(job, old, f"the {half}'s folder or hub name, usually {hub_name(usual)}")
        if from_scratch:
            entry.put("tokenizer" if half == "encoder" else "decoder_tokenizer", found, given_kind)
        else:
            model.put(half, found, given_kind)
    if from_scratch:
        model.put("size", "base", from_scratch)
        job.differs("Both halves are of base size. If the job's were not, change `model`.")
    model.put("latent_size", flags.get_or("--latent_size", count, 32))
    memory = flags.get_or("--latent_as_gpt_memory", switch, True)
    embedding = flags.get_or("--latent_as_gpt_emb", switch, True)
    if not (memory.value or embedding.value):
        raise job.file.error(
            "the decoder would never get the latent. Set one to 1.", memory, embedding
        )
    route = "embedding" if not memory.value else "both" if embedding.value else "memory"
    model.put("injection", route, memory, embedding)


def _carry_kl(job: Conversion, flags: Options, kl: Section, script: Value[str]) -> None:
    pretraining = "pretraining" in script.value
    beta, scheduled = flags.get_or("--beta", number, 1.0), flags.get("--use_beta_schedule", switch)
    if pretraining and not scheduled:
        kl.put("beta", 0.0)
        beta.leave("Without --use_beta_schedule, Optimus's pretraining keeps beta at 0.")
        job.differs(
            "`kl.beta` is 0, as it is in Optimus's pretraining without --use_beta_schedule."
        )
    else:
        kl.put("beta", beta, scheduled)
    kl.put("cycles", 10 if pretraining else 1, script)
    kl.put("ratio_zero", flags.get_or("--ratio_zero", number, 0.25))
    kl.put("ratio_increase", flags.get_or("--ratio_increase", number, 0.25))
    kl.put("free_bits", flags.get_or("--dim_target_kl", number, 3.0))
