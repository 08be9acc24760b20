customizerConfig:
  models:
    org/tiny.v2:
      training_options:
        - training_type: sft
          finetuning_type: all_weights
          num_gpus: 4
          num_nodes: 3
          tensor_parallel_size: 2
        - {training_type: sft, finetuning_type: lora, num_gpus: 1}
      max_seq_length: 4096
      model_path: tiny
      model_uri: hf://some-org/tiny@v2
      micro_batch_size: 2
      sequence_packing: {pack_size: 3000}
    private:
      model_path: /old-cluster/private
      max_seq_length: 2048
      training_options:
        - {training_type: sft, finetuning_type: p_tuning, num_gpus: 2}
  training: {training_timeout: 5400}
  openTelemetry:
    metricsExporter: otlp
    exporterOtlpEndpoint: https://user:s3cr3t-of-the-test@collector.invalid:4317
wandb:
  secretValue: s3cr3ts3cr3ts3cr3ts3cr3ts3cr3t00
