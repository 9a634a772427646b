"""Working with the results in a run folder."""

from pentagym.analysis.exporting import export
from pentagym.analysis.rescoring import rescore

__all__ = ["export", "rescore"]
