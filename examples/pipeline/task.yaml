# What the stages share. The base model has no chat template, so this gives it one that ends a reply with its EOS.
policy:
  model_name: HuggingFaceTB/SmolLM2-135M
  tokenizer:
    chat_template: >-
      {% for message in messages %}{% if message.role == 'assistant' %}Answer:{{ '\n' + message.content + eos_token }}{%
      else %}Question: {{ message.content + '\n' }}{% endif %}{% endfor %}{% if add_generation_prompt %}Answer:{{ '\n' }}{% endif %}
