"""Checking an environment, and working with the results in a run folder."""

from pentagym.analysis.checking import check
from pentagym.analysis.comparing import compare
from pentagym.analysis.exporting import export
from pentagym.analysis.rescoring import rescore

__all__ = ["check", "compare", "export", "rescore"]
