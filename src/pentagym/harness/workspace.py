"""`Workspace`: tools for working on code: a shell, Python and files, in a sandbox."""

from pentagym.core.task import Task
from pentagym.harness.tools import tool
from pentagym.sandbox import Result, Sandbox

_MAX_READ_CHARACTERS = 16_000


class Workspace:
    """A tool class for `ToolLoop`. The work folder starts with the task's `files` field.

    Subclass it to add tools, or to override `make_sandbox`. A reward can use
    `rollout.state.sandbox`, which is closed after it.
    """

    def __init__(self, task: Task) -> None:
        self.sandbox = self.make_sandbox(task)

    def make_sandbox(self, task: Task) -> Sandbox:
        """Chooses the starting files, the image and the limits."""
        return Sandbox(files=task.data.get("files"))

    async def close(self) -> None:
        await self.sandbox.close()

    @tool
    async def shell(self, command: str) -> str:
        """Run a shell command. The current folder and variables are kept. There is no network."""
        return show(await self.sandbox.shell(command))

    @tool
    async def python(self, code: str) -> str:
        """Run a Python script in the work folder, and see what it prints."""
        return show(await self.sandbox.run("python3 -u -", stdin=code))

    @tool
    async def read_file(self, path: str, first_line: int = 1) -> str:
        """Read a text file. Paths start from the work folder."""
        lines = (await self.sandbox.get(path)).decode(errors="replace").split("\n")
        if not 1 <= first_line <= len(lines):
            return f"Error: first_line must be from 1 to {len(lines)}."
        text = "\n".join(lines[first_line - 1 :])
        if len(text) <= _MAX_READ_CHARACTERS:
            return text or "[empty]"
        shown = text[:_MAX_READ_CHARACTERS]
        line = first_line + shown.count("\n")
        return f"{shown}\n[cut in line {line} of {len(lines)}; use first_line to read on]"

    @tool
    async def write_file(self, path: str, content: str) -> str:
        """Create or replace a file."""
        await self.sandbox.put(path, content)
        return f"Wrote {path}."

    @tool
    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the text `old`, which must occur exactly once in the file, with `new`."""
        if not old:
            return "Error: `old` is empty. Use write_file to replace the whole file."
        content = await self.sandbox.get(path)  # as bytes, so that the rest stays as it was
        if (count := content.count(old.encode())) != 1:
            return f"Error: `old` occurs {count} times in {path}, and must occur exactly once."
        await self.sandbox.put(path, content.replace(old.encode(), new.encode()))
        return f"Edited {path}."


def show(result: Result) -> str:
    """A command's result as the text to show the model."""
    parts = [text.removesuffix("\n") for text in (result.stdout, result.stderr) if text]
    if result.limit:
        parts.append(
            f"[over the limit on {result.limit}: all processes were stopped, and the shell reset]"
        )
    elif result.exit_code:
        parts.append(f"[exit status {result.exit_code}]")
    return "\n".join(parts) or "[no output]"
