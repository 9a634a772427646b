"""Compare models' results on the same tasks: `pentagym compare`.

Start with `command`, which reads run folders as `arms`, and `comparison`, which compares those.
`differences` bounds the candidate minus the baseline, and `verdicts` decides. `results` holds the
result types, and `notes`, `formatting` and `report` present them.
"""

from pentagym.analysis.compare.arms import Arm
from pentagym.analysis.compare.command import compare, read_arm
from pentagym.analysis.compare.comparison import compare_arms
from pentagym.analysis.compare.report import as_html, as_text
from pentagym.analysis.compare.results import Comparison

__all__ = [
    "Arm",
    "Comparison",
    "as_html",
    "as_text",
    "compare",
    "compare_arms",
    "read_arm",
]
