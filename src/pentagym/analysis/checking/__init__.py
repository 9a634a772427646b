"""Probe an environment and its reward before spending compute: `pentagym check`."""

from pentagym.analysis.checking.stages import check

__all__ = ["check"]
