"""A chat model behind an HTTP API. Start with `model`."""
