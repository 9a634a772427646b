"""Train on any environment with verl: an agent loop, its YAML, and the data set.

See docs/trainers.md. Only running the loop needs verl.
"""

from pentagym.bridges.verl.agent_loop import AgentLoop
from pentagym.bridges.verl.export import write

__all__ = ["AgentLoop", "write"]
