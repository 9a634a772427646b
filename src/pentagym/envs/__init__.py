"""Bundled environments. Each module has an `env`, and uses only the public API."""
