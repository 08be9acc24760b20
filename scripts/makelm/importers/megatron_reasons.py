"""Why Megatron's other flags are not carried. Keys are flags and globs, separated by spaces."""

EXPERTS = "--num-experts --mlp-type --topk --expert-interval --*moe* --use-tutel"

HARMLESS = {
    "--save --load --finetune": "Checkpoints go into the store, and a run resumes from its own.",
    "--no-load-* --no-save-* --override-* --use-checkpoint-*": (
        "A resumed run always equals an unbroken one."
    ),
    "--data-impl --mmap-warmup --num-workers --data-cache-path --dataloader-type": (
        "makelm maps the .bin file and computes the order of samples."
    ),
    "--exit-duration-in-mins --exit-signal-handler --adlr-autoresume*": (
        "makelm stops before the time limit by itself, and goes on in the next job."
    ),
    "--log-* --no-log-* --tensorboard-* --wandb-id --timing-* --use-timer": (
        "makelm logs a fixed set of curves."
    ),
    "--*loss-scale* --hysteresis": "makelm scales an fp16 loss dynamically.",
    "--no-*-fusion --use-flash-attn* --no-persist-layer-norm --onnx-safe --openai-gelu "
    "--no-query-key-layer-scaling --attention-softmax-in-fp32 --fp32-residual-connection "
    "--fp16-lm-cross-entropy --accumulate-allreduce-grads-in-fp32": (
        "It picks a kernel, which changes only speed and rounding."
    ),
    "--checkpoint-num-layers --distribute-checkpointed-activations --partition-activations "
    "--contigious-checkpointing --checkpoint-in-cpu --synchronize-each-layer --recompute-* "
    "--zero-* --remote-device --use-pin-memory --cpu-optimizer --cpu-torch-adam "
    "--use-distributed-optimizer --sequence-parallel --use-contiguous-buffers-in-ddp "
    "--no-scatter-gather-tensors-in-pipeline --num-layers-per-virtual-pipeline-stage "
    "--no-pipeline-parallel --no-async-*": "It tunes memory or traffic in Megatron's own engine.",
    "--use-mpi --local_rank --device-count --use-cpu-initialization --lazy-mpu-init": (
        "makelm starts the processes itself."
    ),
}

CHANGING = {
    "--exit-interval": "The study trains for all its `steps`. Lower them to stop earlier.",
    "--rampup-batch-size": "makelm trains at the final batch size from the start.",
    "--reset-position-ids --reset-attention-mask --eod-mask-loss": (
        "In makelm attention, positions and loss run across the ends of documents."
    ),
    EXPERTS: "makelm has no mixture of experts: the model is dense.",
    "--swiglu --use-rotary-position-embeddings --position-embedding-type --rotary-* "
    "--normalization --disable-bias-linear --untie-* --num-key-value-heads --num-query-groups "
    "--group-query-attention --no-position-embedding": (
        "The model is a GPT-2. For Llama's layout set `model.type: llama` and `model.kv_heads`."
    ),
    "--kv-channels --apply-residual-connection-post-layernorm --init-method-xavier-uniform "
    "--vocab-extra-ids": "makelm's GPT-2 has no such variant.",
}
