"""Write a run's rollouts in a format that other tools read: `pentagym export`.

Start with `command`, which lists the formats. `selection` chooses the rollouts, and `chats`,
`tables` and `atif` write them.
"""

from pentagym.analysis.export.command import ExportResult, export

__all__ = ["ExportResult", "export"]
