"""An HTTP server that offers chat models in the OpenAI and Anthropic APIs. Start with `server`.

`standalone` and `recorder` are the `pentagym gateway` command.
"""
