"""An HTTP server that offers chat models in the OpenAI and Anthropic APIs."""
