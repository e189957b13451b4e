"""The HTTP endpoint that agents call: OpenAI's and Anthropic's wire formats, over one `Session` for each episode."""
