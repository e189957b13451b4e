# Judges a model on rows that neither stage trains or validates on.
defaults: grpo.yaml
grpo: {max_val_samples: null}
data: {validation: test.jsonl}
