"""Outside agents as harnesses. They reach the model through the gateway.

Start at `command`, which runs a program. `link` connects an agent to an episode, and `calls`
holds its model calls to a budget. `presets/` installs other projects' agents.
"""
