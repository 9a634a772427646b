"""`pentagym new`, `pentagym list` and `pentagym add`."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pentagym.cli import console, options
from pentagym.cli.console import show, table, tell, working
from pentagym.core.errors import InputError, RunError, did_you_mean

if TYPE_CHECKING:
    from pentagym.hub.add import Plan
    from pentagym.hub.catalog import Entry


def new_command(
    name: Annotated[str, Argument(metavar="NAME", help="Such as stock-count.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new or empty folder. [default: ./NAME]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write a new environment, with a test, ready to install.

    \b
    Example:
      pentagym new stock-count
    """
    with working(as_json):
        from pentagym.hub.scaffold import scaffold

        made = scaffold(name, out)
    text = (
        f"Wrote {made.folder}: {', '.join(made.files)}\n"
        f"`pytest {shlex.quote(made.folder)}` runs its test, and "
        f"`{console.command('add', Path(made.folder))}` installs it."
    )
    show(made, text, as_json, then=console.command("check", Path(made.module)))


def list_command(
    words: Annotated[
        list[str] | None, Argument(metavar="WORD", help="Show those that match every word.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Search the bundled and installed environments.

    \b
    Example:
      pentagym list order number
    """
    with working(as_json):
        from pentagym.hub.catalog import search

        found = search(words or [])
        names = [] if found.environments else [entry.name for entry in search().environments]
    if found.environments:
        text = _entries_text(found.environments)
        then = console.command("check", found.environments[0].name)
    else:
        text = f"No environment matches. {did_you_mean('-'.join(words or ()), names)}".rstrip()
        then = console.command("list")
    show(found, text, as_json, then=then)


def _entries_text(entries: "list[Entry]") -> str:
    return table({entry.name: _about(entry) for entry in entries})


def _about(entry: "Entry") -> str:
    lines = [entry.description or "(no description)"]
    if not entry.bundled:
        source = f" from {entry.source}" if entry.source else ""
        revision = f" at {entry.revision}" if entry.revision else ""
        lines.append(f"{entry.package} {entry.version}{source}{revision}")
    return "\n".join(lines)


def add_command(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A git URL[@REVISION], a folder, a package[==VERSION] or hf:OWNER/NAME.",
        ),
    ],
    yes: Annotated[bool, Option("--yes", "-y", help="Install without asking.")] = False,
    as_json: options.Json = False,
) -> None:
    """Install an environment, after showing what will run.

    \b
    Example:
      pentagym add https://example.com/team/stock-count.git@v1
    """
    with working(as_json):
        from pentagym.hub.add import install, prepare
        from pentagym.system.progress import waiting

        tell("Fetching it...")  # not a bar, which would draw over git's request for a password
        with prepare(source) as plan:
            tell(_plan_text(plan))
            if not yes:
                _confirm()
            with waiting("Installing"):
                added = install(plan)
    then = console.command("check", added.environments[0].name)
    show(added, f"Installed:\n{_entries_text(added.environments)}", as_json, then=then)


def _plan_text(plan: "Plan") -> str:
    project = plan.project
    rows = {
        "Source": plan.source.shown,
        "Pinned to": plan.revision,
        "Package": f"{project.name} {project.version}".strip() or "known only once it is built",
        "Replaces": plan.replaces and f"the installed {project.name} {plan.replaces}",
        "Offers": ", ".join(project.environments),
        "Builds with": project.builds_with,
        "Also installs": ", ".join(project.requires),
        "Its files": str(plan.folder),
        "Into": sys.prefix,
        "Runs": "\n".join(plan.commands),
    }
    warning = "Its code will run on this machine as you, outside any sandbox."
    return f"{table({label: text for label, text in rows.items() if text})}\n\n{warning}"


def _confirm() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("Nothing was installed: there is no terminal to ask in. Pass --yes.")
    print("Install it? [y/N] ", end="", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise RunError("Nothing was installed.")
