"""Chat models and samplers. Start with `protocols`; `open` turns a user's `model` into one.

`endpoint/` calls a chat API. `token_model` joins a renderer (`templates/`) to a sampler (`local/`
or `servers/`), so that each turn has its exact token ids.
"""
