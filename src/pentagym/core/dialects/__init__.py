"""The three API dialects: OpenAI Chat Completions, OpenAI Responses and Anthropic Messages."""
