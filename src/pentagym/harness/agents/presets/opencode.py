"""OpenCode: one binary, which npm's opencode-ai takes from a package for each platform."""

import json
import logging
import platform
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pentagym.core.errors import InputError
from pentagym.harness.agents.presets.preset import Preset, Variables
from pentagym.sandbox import Sandbox
from pentagym.system.install import installed, run
from pentagym.system.peers import version_of

_DISABLED = (
    *("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE"),
    *("EXTERNAL_SKILLS", "PROJECT_CONFIG"),
)
_VARIABLES = {f"OPENCODE_DISABLE_{feature}": "1" for feature in _DISABLED} | {
    "OPENCODE_PURE": "1",
    "npm_config_offline": "true",  # it tries to install its plugin package even so
}
_DAY_IN_MILLISECONDS = 86_400_000
_MACHINES = {"x86_64": "x64", "aarch64": "arm64"}
# OpenCode requires both limits. The model's own context is what really ends a rollout.
_LIMITS = {"context": 1_000_000, "output": 4096}


@dataclass(frozen=True)
class OpenCode(Preset):
    name: str = "opencode"
    version: str = version_of("opencode")
    memory_mb: int = 1024
    processes: int = 64
    reserve_mb: int = 16_384  # with little, it takes four times the processor time
    tool_prefix: str = "pentagym_"

    def install(self, backend: str) -> Path:
        return installed(f"opencode-{self.version}", self._install_into)

    async def launch(
        self, sandbox: Sandbox, folder: str | None, given: Variables
    ) -> tuple[list[str], Variables]:
        config = _config(given)
        if (await sandbox.run("command -v rg")).exit_code:
            _warn_of_ripgrep()
            config["permission"] |= {"grep": "deny", "glob": "deny"}
        variables = _VARIABLES | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}
        # The policy's commands get the usual limit back, so that one fails, and not the agent.
        kilobytes = (sandbox.settings.memory_mb - self.memory_mb) * 1024
        limit = f'echo "ulimit -d {kilobytes}" > ~/.limit && echo ~/.limit'
        script = (await sandbox.run(limit)).stdout.strip()
        return ["env", f"BASH_ENV={script}", f"{folder}/opencode", "run"], variables

    def _install_into(self, folder: Path) -> None:
        if sys.platform != "linux" or platform.machine() not in _MACHINES:
            raise InputError("The opencode harness needs Linux on x86-64 or Arm.")
        binary = folder / "opencode"
        if found := self._on_path():
            shutil.copyfile(found, binary)
        else:
            self._download(folder / "npm").rename(binary)
            shutil.rmtree(folder / "npm")
        binary.chmod(0o755)

    def _on_path(self) -> str | None:
        """Only the binary itself will do, and not a script that starts it."""
        if found := shutil.which("opencode"):
            with suppress(InputError, OSError), Path(found).open("rb") as file:
                if file.read(4) == b"\x7fELF" and run([found, "--version"]) == self.version:
                    return found
        return None

    def _download(self, folder: Path) -> Path:
        if not (npm := shutil.which("npm")):
            raise InputError(
                f"The opencode harness needs npm, or else OpenCode {self.version} on PATH."
            )
        package = f"opencode-linux-{_MACHINES[platform.machine()]}"
        if package.endswith("x64") and "avx2" not in Path("/proc/cpuinfo").read_text():
            package += "-baseline"
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        run([npm, "install", f"{package}@{self.version}", "--prefix", folder, *quiet])
        return folder / "node_modules" / package / "bin" / "opencode"


def _config(given: Variables) -> dict[str, Any]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": given["OPENAI_BASE_URL"], "apiKey": given["OPENAI_API_KEY"]},
        "models": {"policy": {"limit": _LIMITS}},
    }
    config: dict[str, Any] = {
        "autoupdate": False,
        "share": "disabled",
        "snapshot": False,
        "lsp": False,
        "formatter": False,
        "enabled_providers": ["pentagym"],
        "provider": {"pentagym": provider},
        "model": "pentagym/policy",
        "permission": {"*": "allow", "webfetch": "deny", "websearch": "deny"},
        "compaction": {"auto": False},
        "agent": {"title": {"disable": True}},
    }
    if url := given.get("PENTAGYM_MCP_URL"):
        headers = {"Authorization": f"Bearer {given['PENTAGYM_MCP_TOKEN']}"}
        server = {"type": "remote", "url": url, "headers": headers, "oauth": False}
        # Our own tool timeout is the one that should apply.
        config["mcp"] = {"pentagym": server | {"timeout": _DAY_IN_MILLISECONDS}}
    return config


@cache
def _warn_of_ripgrep() -> None:
    logging.getLogger("pentagym").warning(
        "The sandbox has no rg, so OpenCode's grep and glob tools are off. Install ripgrep."
    )
