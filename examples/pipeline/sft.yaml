# Teaches the form of a reply, one number and then the end, from a weak solver's demonstrations.
defaults: task.yaml
name: ages-sft
policy:
  optimizer: {lr: 5.0e-5}
sft: {batch_size: 16, max_num_steps: 12}
data: {train: demonstrations.jsonl}
checkpointing: {save_period: 12}
