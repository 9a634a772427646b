"""Offer an environment to other frameworks: `pentagym serve`."""

PROTOCOLS = {
    "mcp": "pentagym.bridges.serving.over_mcp",
    "nemo-gym": "pentagym.bridges.nemo_gym.server",
    "openenv": "pentagym.bridges.openenv.server",
}
"""Each module has `routes(sessions)`, an async context manager that yields a handler for each path,
and `PATH`, which ends the URL that clients are given. It may also have `over_stdio`."""
