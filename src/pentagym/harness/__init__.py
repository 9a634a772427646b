"""Stage 2: the code that calls the model."""

from pentagym.harness.command import Command
from pentagym.harness.episode import Episode
from pentagym.harness.mcp_tools import MCP
from pentagym.harness.simulated_user import SimulatedUser
from pentagym.harness.tool_loop import ToolLoop
from pentagym.harness.tools import tool
from pentagym.harness.workspace import Workspace

__all__ = ["MCP", "Command", "Episode", "SimulatedUser", "ToolLoop", "Workspace", "tool"]
