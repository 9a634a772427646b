"""Refuse a task that would not run here as its author meant."""

from pentagym.bridges.harbor import host_image
from pentagym.bridges.harbor.options import Options, Unsupported
from pentagym.bridges.harbor.plans import COMPOSE, Place, Plan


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


def check_user(user: str | int | None, options: Options) -> None:
    if str(user or 0).partition(":")[0] not in ("0", "root") and not options.as_root:
        raise Unsupported(
            f"it runs as the user {user}, and the sandbox has only root, who can read every file. "
            "To accept that, pass --arg as_root=true"
        )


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
    if options.images == "host":
        host_image.image_of(place, plan.folder)
    elif not (place.image or place.dockerfile):
        raise Unsupported(
            "it has no environment/Dockerfile and no docker_image. To use this machine's "
            "programs, pass --arg images=host"
        )


def _check_network(plan: Plan) -> None:
    modes = plan.network_modes()
    if "allowlist" in modes | {step.verification.network for step in plan.steps}:
        raise Unsupported("it allows only some hosts, and a sandbox has all of the network or none")
    if len(modes) > 1:
        raise Unsupported("its network is on in one phase and off in another, in one sandbox")
