version: v2
description: Small T5 with negative examples
tasks:
  - name: small t5
    resources: {gpuCount: 2, cpuCount: 12, memory: 64 GiB}
    image: {beaker: someone/image}
    command: [deepspeed, --master_port=29501, src/run_s2s.py]
    arguments:
      - --learning_rate=3e-4
      - --do_predict
      - --do_train
      - --model_name_or_path
      - t5-small
      - --num_neg_examples
      - 1
      - --add_explanation
      - --per_device_train_batch_size=4
      - --gradient_accumulation_steps=3
      - --max_target_length=32
      - --warmup_ratio=0.1
      - --task_dir=/mnt/ni/tasks
      - --data_dir=/mnt/ni/splits/xlingual
      - --output_dir=/results
      - --hub_token=s3cr3t-of-the-test
      - --deepspeed=ds_configs/stage3.config
      - --bf16
      - --report_to=wandb
    envVars:
      - {name: WANDB_PROJECT, value: tuning}
      - {name: WANDB_API_KEY, value: s3cr3t-of-the-test}
      - {name: HF_TOKEN, secret: s3cr3t-of-the-test}
      - {name: NCCL_DEBUG, value: WARN}
    datasets:
      - {mountPath: /mnt/ni, source: {beaker: someone/instructions}}
    result: {path: /results}
