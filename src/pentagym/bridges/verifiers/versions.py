"""The releases of verifiers that are run. Each key names a module in `outside`."""

from pentagym.peers import version_of

VERSIONS = {"current": version_of("verifiers"), "legacy": version_of("verifiers-legacy")}
