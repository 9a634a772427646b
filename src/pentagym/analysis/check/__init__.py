"""Probe an environment and its reward before spending compute: `pentagym check`.

Start with `command`. It calls `probes`, which checks the tasks (`task_sets`) and runs scripted
`policies`. Their rollouts are judged in `scores`, `failures` and `shared_state`. With a real model,
`pass_rates` comes last. `report` holds the result types.
"""

from pentagym.analysis.check.command import check

__all__ = ["check"]
