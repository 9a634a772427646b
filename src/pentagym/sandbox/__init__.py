"""Run code that a model wrote, in isolation. Start at `box.Sandbox`.

A back end (`backends`) starts Python in isolation, and `connection` sends requests to the
supervisor that runs there (`inside`). `hidden_tests`, `hosting` and `rooted` build on `Sandbox`.

Exported Harbor tasks ship this package to containers that have no dependencies. Before importing
anything new here, see which modules bridges/harbor/export ships with it.
"""

from pentagym.sandbox.box import Result, Sandbox

__all__ = ["Result", "Sandbox"]
