"""Put models' results on the same tasks side by side: `pentagym compare`."""

from pentagym.analysis.comparing.arms import Arm
from pentagym.analysis.comparing.comparison import compare_arms
from pentagym.analysis.comparing.intervals import best_bound, groups_needed
from pentagym.analysis.comparing.page import as_html
from pentagym.analysis.comparing.results import Comparison
from pentagym.analysis.comparing.runs import compare, read_arm
from pentagym.analysis.comparing.text import as_text

__all__ = [
    "Arm",
    "Comparison",
    "as_html",
    "as_text",
    "best_bound",
    "compare",
    "compare_arms",
    "groups_needed",
    "read_arm",
]
