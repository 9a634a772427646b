"""Refuse a task that would not run here as its author meant."""

import re
from pathlib import Path

from pentagym.bridges.harbor import folders, host_image
from pentagym.bridges.harbor.options import Options, Unsupported
from pentagym.bridges.harbor.plans import COMPOSE, Place, Plan
from pentagym.core.errors import InputError
from pentagym.sandbox import bubblewrap

_BUILD_FILE = re.compile(r"(docker|container)file(\..*)?|(docker-)?compose\.ya?ml", re.IGNORECASE)
# An engine carries these out even when told to build with no network.
_FETCHES = re.compile(
    r"^[ \t]*(ADD\s.*(://|git@)|RUN\s+(--\S+\s+)*--network=host).*", re.IGNORECASE | re.MULTILINE
)


def check_supported(plan: Plan, options: Options) -> None:
    for place in plan.places():
        _check_place(plan, place, options)
    for step in plan.steps:
        options.expand(step.verification.variables)
        services = {artifact.service or "main" for artifact in step.verification.artifacts}
        if others := (services | {hook.service for hook in step.verification.collect}) - {"main"}:
            raise Unsupported(f"it needs a second service, {others.pop()}")
    config, first = plan.config, plan.steps[0].name
    phases = (phase for step in config.steps for phase in (step.agent, step.verifier))
    for phase in (config.agent, config.verifier, *phases):
        check_user(phase.user, options)
    if ((plan.folder / "steps" / first if first else plan.folder) / "trajectory.json").exists():
        raise Unsupported("it starts from the conversation in a trajectory.json")
    if options.network == "all":
        _check_network(plan)
    _check_uploads(plan, options)


def check_user(user: str | int | None, options: Options) -> None:
    if str(user or 0).partition(":")[0] not in ("0", "root") and not options.as_root:
        raise Unsupported(
            f"it runs as the user {user}, and the sandbox has only root, who can read every file. "
            "To accept that, pass --arg as_root=true"
        )


def unused_build_files(plan: Plan, options: Options) -> list[Path]:
    """Harbor passes over them too, but their author may not know that."""
    places = list(plan.places())
    used = {p.folder / "Dockerfile" for p in places if p.dockerfile or options.images == "host"}
    searched = {plan.folder, *(folder for step in plan.steps for folder in step.verification.tests)}
    searched |= {place.folder for place in places if not place.is_uploaded}
    return sorted({path for folder in searched for path in _build_files(folder)} - used)


def _build_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _BUILD_FILE.fullmatch(path.name))


def _check_place(plan: Plan, place: Place, options: Options) -> None:
    machine = place.machine
    needs = {
        f"the operating system {machine.os}": machine.os.lower() != "linux",
        "a GPU or TPU": machine.gpus or machine.tpu,
        "MCP servers": machine.mcp_servers,
        "an agent with skills": machine.skills_dir,
        "Docker Compose": (place.folder / COMPOSE).exists(),
    }
    if need := next((name for name, needed in needs.items() if needed), None):
        raise Unsupported(f"it needs {need}")
    options.expand(machine.env)
    if not place.has_image and (stray := _build_files(place.folder) + _build_files(plan.folder)):
        name = stray[0].relative_to(plan.folder)
        raise Unsupported(f"it has {name}, and Harbor builds only environment/Dockerfile")
    if options.images == "host" or not place.has_image:
        host_image.image_of(place, plan.folder)
        if bubblewrap.shows(plan.folder):
            raise Unsupported("it lies among this machine's programs, where the policy can read it")
    elif place.dockerfile and options.network == "none":
        _check_offline(place.dockerfile)


def _check_offline(dockerfile: Path) -> None:
    if line := _FETCHES.search(re.sub(r"\\[ \t]*\n", "", folders.read_text(dockerfile))):
        raise Unsupported(
            f"its Dockerfile's `{line[0].strip():.60}` uses the network. To allow that, pass "
            "--arg network=build"
        )


def _check_uploads(plan: Plan, options: Options) -> None:
    """Now, and not when a long run comes to this task."""
    hidden = {f for s in plan.steps for f in (*s.verification.tests, s.solution) if f}
    for folder in hidden:
        folders.listing(folder, plan.folder, ignoring=True)
    shown = [step.files for step in plan.steps if step.files]
    shown += [plan.place.folder] if plan.place.is_uploaded else []
    if options.images == "host":
        shown += [source for source, _ in host_image.image_of(plan.place, plan.folder).copies]
    for path in (path for source in shown for path in folders.listing(source, plan.folder)):
        if any(path.resolve().is_relative_to(folder.resolve()) for folder in hidden):
            raise InputError(f"{path} is a link that would show the policy the tests or solution.")


def _check_network(plan: Plan) -> None:
    modes = plan.network_modes()
    if "allowlist" in modes | {step.verification.network for step in plan.steps}:
        raise Unsupported("it allows only some hosts, and a sandbox has all of the network or none")
    if len(modes) > 1:
        raise Unsupported("its network is on in one phase and off in another, in one sandbox")
