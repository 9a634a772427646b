"""Stage 2: the code that calls the model."""

from pentagym.harness.agents.command import Command
from pentagym.harness.episode import Episode
from pentagym.harness.mcp.tools import MCP
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.tools import tool
from pentagym.harness.user import SimulatedUser
from pentagym.harness.workspace import Workspace

__all__ = ["MCP", "Command", "Episode", "SimulatedUser", "ToolLoop", "Workspace", "tool"]
