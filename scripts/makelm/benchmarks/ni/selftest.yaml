datasets:
  tasks: {path: samples/ni}
finetune:
  instruct: {benchmark: ni, dataset: tasks, models: ./t5, max_source_length: 64, max_target_length: 6, max_eval_instances_per_task: 3, dropout: 0}
