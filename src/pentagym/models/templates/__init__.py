"""Chat templates: messages to token ids and back. Start with `renderer`."""
