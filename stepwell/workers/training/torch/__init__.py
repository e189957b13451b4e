"""The torch backend: plain setup, data and train functions over a transformers model."""
