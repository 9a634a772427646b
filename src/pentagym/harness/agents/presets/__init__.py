"""Other projects' agents, ready to run in a sandbox. Start at `preset.Preset`."""

from pentagym.core.errors import InputError
from pentagym.harness.agents.presets.mini_swe_agent import MiniSweAgent
from pentagym.harness.agents.presets.opencode import OpenCode
from pentagym.harness.agents.presets.preset import Preset

PRESETS: dict[str, Preset] = {preset.name: preset for preset in (OpenCode(), MiniSweAgent())}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"There is no harness named {name!r}, only {' and '.join(PRESETS)}.")
    return PRESETS[name]
