"""Probe an environment and its reward before spending compute: `pentagym check`."""

from pentagym.analysis.check.command import check

__all__ = ["check"]
