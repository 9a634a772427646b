"""The releases of verifiers that are run. Each key names a module in `outside`."""

VERSIONS = {"current": "0.4.0", "legacy": "0.3.1"}
