"""A place to run code that a model wrote."""

from pentagym.sandbox.box import Result, Sandbox

__all__ = ["Result", "Sandbox"]
