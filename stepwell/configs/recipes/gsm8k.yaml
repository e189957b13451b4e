# Grade-school maths (Cobbe et al., 2021), sized for a CPU.
# For a local copy: data.train=train.jsonl data.validation=test.jsonl
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 512
  optimizer: {lr: 5.0e-6}
  generation: {max_new_tokens: 192, temperature: 1.0}
grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 200
  val_period: 50
  max_val_samples: 64
data:
  train: openai/gsm8k:main
  validation: auto
  system_prompt: Solve the problem step by step. Put the final answer in \boxed{}.
env:
  rewards: [math]
