"""From logged traces to a trained model."""

from pentagym.traces.importer import import_traces

__all__ = ["import_traces"]
