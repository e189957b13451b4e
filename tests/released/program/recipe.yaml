policy:
  worker_extension_cls: worker.py:Worker
  optimizer: {lr: 1e-2}
  generation: {max_new_tokens: 6}
grpo: {max_num_steps: 2, num_prompts_per_step: 2, num_generations_per_prompt: 3, max_val_samples: 2}
data: {train: train.jsonl, validation: train.jsonl}
env: {rewards: ["worker.py:score"], timeout_s: 900}
