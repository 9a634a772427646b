"""Show an error with only the frames of the user's own code."""

import sysconfig
import traceback
from pathlib import Path

from pentagym.core.errors import describe

_NOT_THEIRS = (
    "<frozen",
    str(Path(__file__).parents[1]) + "/",
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
)


def with_own_frames(error: BaseException) -> str:
    """The cause on the first line, then where in the user's code it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THEIRS)]
    return "\n".join([describe(error), "".join(traceback.format_list(own))]).rstrip()
