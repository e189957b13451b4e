"""Training the Llama architecture in float32 on a CPU, with backward passes of our own."""
