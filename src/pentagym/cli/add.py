"""`pentagym add`."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pentagym.cli import onward, options
from pentagym.cli.console import show, tell, working
from pentagym.cli.layout import table
from pentagym.cli.listing import entries_text
from pentagym.core.errors import InputError, RunError

if TYPE_CHECKING:
    from pentagym.hub.adding import Plan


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
        from pentagym.hub.adding import install, prepare
        from pentagym.rollout.progress import waiting

        tell("Fetching it...")  # not a bar, which would draw over git's request for a password
        with prepare(source) as plan:
            tell(_plan_text(plan))
            if not yes:
                _ask()
            with waiting("Installing"):
                added = install(plan)
    then = onward.command("check", added.environments[0].name)
    show(added, f"Installed:\n{entries_text(added.environments)}", as_json, then=then)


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


def _ask() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("Nothing was installed: there is no terminal to ask in. Pass --yes.")
    print("Install it? [y/N] ", end="", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise RunError("Nothing was installed.")
