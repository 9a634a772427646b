"""The settings of `eval`, `train`, `sft` and `distill`, each declared once.

To add one, add a field to its record with `setting`, and use it: for `train`, that is `RlSettings`
if it must match on resume, or else `RunOptions`. It is then a keyword of the function, a flag, a
`--config` key and, if it is for training, a setting of `distill`.

`pentagym --help` and Harbor's exported graders import this, so it needs only the standard library.
"""

# ruff: noqa: RUF009, as `setting` returns a `dataclasses.field`

import inspect
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial, wraps
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Literal, ParamSpec, TypeVar

from pentagym.core import defaults
from pentagym.core.errors import InputError, did_you_mean, unknown
from pentagym.core.template_args import read_template_args, template_args_text

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound="Settings")


@dataclass(frozen=True, eq=False, repr=False)
class Setting:
    name: str
    type: Any
    default: Any
    metavar: str
    help: str
    check: Callable[..., None] | None


def setting(default: Any, metavar: str, help: str, check: Callable[..., None] | None = None) -> Any:
    """A field of a `Settings` record. `check` is called as `check(name=value)`."""
    return field(default=default, metadata={"metavar": metavar, "help": help, "check": check})


class Settings:
    """The base of the records below. It runs their fields' checks.

    They have no repr, which could show a key, and no `==`: generating those slows `--help`.
    """

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for each in fields(self):
            if check := each.metadata.get("check"):
                check(**{each.name: getattr(self, each.name)})

    @classmethod
    def declared(cls) -> list[Setting]:
        return [Setting(f.name, f.type, f.default, **f.metadata) for f in fields(cls) if f.metadata]

    @classmethod
    def one(cls, name: str, **changes: Any) -> Setting:
        """One setting, for a command that may give it another default or help."""
        return replace(next(each for each in cls.declared() if each.name == name), **changes)

    @classmethod
    def pick(cls: type[S], keywords: Mapping[str, Any]) -> S:
        """The record of those keywords that are its fields."""
        return cls(**{f.name: keywords[f.name] for f in fields(cls) if f.name in keywords})

    def as_keywords(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in self.declared()}

    def changed(self, *, but: Iterable[str] = ()) -> dict[str, Any]:
        """The settings that are not at their defaults.

        `run.json` gets a new setting only through this, so that runs from before it still resume.
        """
        usual = {each.name: each.default for each in self.declared() if each.name not in but}
        return {k: v for k, v in self.as_keywords().items() if k in usual and v != usual[k]}


def takes(*settings: Setting) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """List these in a function's signature in place of its `**keywords`, and refuse any other."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature, kind = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        own += [
            inspect.Parameter(s.name, kind, default=s.default, annotation=s.type) for s in settings
        ]
        signature = signature.replace(parameters=own)

        @wraps(function)
        def checked(*args: P.args, **keywords: P.kwargs) -> T:
            if name := min(keywords.keys() - signature.parameters.keys(), default=None):
                error = f"{function.__name__}() got an unexpected keyword argument {name!r}."
                raise TypeError(f"{error} {did_you_mean(name, signature.parameters)}".rstrip())
            return function(*args, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate


def check_count(**settings: int | None) -> None:
    for name, value in settings.items():
        if isinstance(value, bool) or not isinstance(value, int | None):
            raise InputError(f"{name} must be a whole number (an int), not {value!r}.")
    check_positive(**settings)


def check_positive(**settings: float | None) -> None:
    for name, value in _numbers(settings):
        if not 0 < value < float("inf"):
            raise InputError(f"{name} must be more than 0, not {value}.")


def check_seconds(**settings: float) -> None:
    """For time limits that cannot be left unset."""
    for name, value in settings.items():
        if value is None:
            raise InputError(f"{name} must be a number of seconds, not None.")
    check_positive(**settings)


def check_not_negative(**settings: float | None) -> None:
    for name, value in _numbers(settings):
        if not 0 <= value < float("inf"):
            raise InputError(f"{name} must be 0 or more, not {value}.")


def _check_share(**settings: Any) -> None:
    for name, value in settings.items():
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise InputError(f"{name} is a share from 0 to 1, not {value!r}.")


def _check_margin(margin: float) -> None:
    check_not_negative(margin=margin)
    if margin >= 1:
        raise InputError(f"The margin must be below 1, not {margin:g}. For 5 points, give 0.05.")


def _check_template_args(template_args: Any) -> None:
    read_template_args(template_args)


def _numbers(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings that are not None, after checking that they are numbers."""
    for name, value in settings.items():
        if not isinstance(value, Real | None):
            raise InputError(f"{name} must be a number, not {value!r}.")
        if isinstance(value, int) and value > sys.maxsize:
            raise InputError(f"{name} must be at most {sys.maxsize:,}.")
        if value is not None:
            yield name, value


def _count(default: int | None, help: str) -> Any:
    return setting(default, "N", help, check_count)


def _switch(help: str) -> Any:
    return setting(False, "", help)


def _time_limit(default: float, what: str) -> Any:
    return setting(default, "SECONDS", f"Time limit for {what}.", check_seconds)


def _learning_rate(lora: float, full: float) -> Any:
    help = f"Learning rate. [default: {lora:g}, or {full:g} with --full]"
    return setting(None, "RATE", help, check_positive)


def _listed(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


# The settings that both evaluation and training have.
_samples = partial(_count, help="Rollouts for each task.")
_concurrency = partial(_count, help="Rollouts in flight at once.")
_max_tokens = partial(
    _count,
    None,
    "Token limit for one turn. [default: the environment's or model's; more if it thinks]",
)
_seed = partial(setting, 0, "N", "Fixes a local model's random choices.")
# Python takes the key itself. Its flag is --api-key-env.
_api_key = partial(setting, None, "NAME", "The environment variable with the endpoint's key.")
_template_args = partial(
    setting,
    None,
    "JSON",
    'Arguments of the chat template, such as {"enable_thinking": false}.',
    _check_template_args,
)
_image_size = partial(
    _count,
    None,
    "Pixels on an image's side, for a local vision-language model. [default: its processor's]",
)
_allow_code_change = partial(
    _switch, "Resume although the environment's code has changed: the earlier results still hold."
)
_ray = partial(
    setting,
    False,
    "[ADDRESS]",
    "With --base-url: run rollouts on a Ray cluster (HOST:PORT), or start a local one.",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits(Settings):
    """How long things may take, in seconds and without time in a queue, and how much may fail."""

    call_timeout: float = _time_limit(defaults.CALL_TIMEOUT, "a model call")
    tool_timeout: float = _time_limit(300.0, "a tool call")
    reward_timeout: float = _time_limit(defaults.REWARD_TIMEOUT, "a reward")
    rollout_timeout: float = _time_limit(defaults.ROLLOUT_TIMEOUT, "a rollout")
    max_failures: float = setting(
        0.5, "SHARE", "Stop when more than this share of rollouts fail.", _check_share
    )


@dataclass(frozen=True, eq=False, repr=False)
class ModelSettings(Settings):
    """Where a model is, if it is not run locally."""

    base_url: str | None = setting(None, "URL", "Use --model at this endpoint instead.")
    api: Literal["chat", "responses", "anthropic", "tokens"] = setting(
        "chat", "", "The API that --base-url speaks. tokens: ids, to vLLM, SGLang or llama.cpp."
    )
    api_key: str | None = _api_key()
    extra_body: Mapping[str, Any] | str | None = setting(
        None, "JSON", "More fields for each request to --base-url, such as a reasoning effort."
    )
    template_args: Mapping[str, Any] | str | None = _template_args()


@dataclass(frozen=True, eq=False, repr=False)
class EvalSettings(Settings):
    split: Literal["train", "eval"] | None = setting(
        None, "", "Which of the environment's tasks. [default: eval, if it has them]"
    )
    samples: int = _samples(1)
    limit: int | None = _count(None, "Only the first N tasks.")
    concurrency: int = _concurrency(defaults.EVAL_CONCURRENCY)
    max_tokens: int | None = _max_tokens()
    temperature: float | None = setting(
        None, "T", "0 is greedy. [default: the endpoint's, or 1]", check_not_negative
    )
    seed: int = _seed()
    price: Sequence[float] | None = setting(
        None,
        "IN,OUT[,CACHED]",
        "What a million tokens cost with --model. [default: its list price, if known]",
    )
    price_per_hour: float | None = setting(
        None, "PRICE", "What an hour costs of the machine that serves --model."
    )
    system: str | Path | None = setting(
        None, "FILE", "Use this file's text in place of the environment's system prompt."
    )
    image_size: int | None = _image_size()
    ray: bool | str = _ray()
    allow_code_change: bool = _allow_code_change()


_BACKENDS = "local", "tinker"


@dataclass(frozen=True, eq=False, repr=False)
class TrainingSettings(Settings):
    """The hyperparameters that SFT and RL share. In `distill`, each applies to both stages."""

    lora_rank: int = _count(16, "Rank of a new adapter.")
    full: bool = _switch("Train all weights, not an adapter.")
    load_in_4bit: bool = _switch("Hold the weights under the adapter in 4 bits (QLoRA).")
    seed: int = _seed()
    eval_limit: int | None = _count(None, "Only N of the held-out tasks.")
    template_args: Mapping[str, Any] | str | None = _template_args()
    image_size: int | None = _image_size()
    backend: Literal["local", "tinker"] = setting(
        "local", "", "Where the weights are. tinker: on a Tinker service, with TINKER_API_KEY."
    )
    backend_url: str | None = setting(
        None, "URL", "A Tinker server of your own. [default: TINKER_BASE_URL, or the hosted one]"
    )
    backend_price: Sequence[float] | None = setting(
        None, "PREFILL,SAMPLE,TRAIN", "What a million tokens cost on the Tinker service."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # One spelling, to compare on resume.
        object.__setattr__(self, "template_args", template_args_text(self.template_args))
        if self.backend not in _BACKENDS:
            raise InputError(unknown("backend", self.backend, _BACKENDS))
        if self.load_in_4bit and (self.full or self.remote):
            other = "--full" if self.full else "--backend tinker"
            raise InputError(f"--load-in-4bit is for a local adapter: it does not go with {other}.")
        if not self.remote and (self.backend_url, self.backend_price) != (None, None):
            raise InputError("--backend-url and --backend-price go with --backend tinker.")
        if (prices := self.backend_price) is not None:
            if not isinstance(prices, Sequence) or len(prices) != 3 or None in prices:
                raise InputError(f"backend_price is PREFILL,SAMPLE,TRAIN, not {prices!r}.")
            for price in prices:
                check_not_negative(backend_price=price)

    def changed(self, *, but: Iterable[str] = ()) -> dict[str, Any]:
        """A server may move, and its prices may change, while a run is stopped."""
        return super().changed(but=[*but, "backend_url", "backend_price"])

    @property
    def remote(self) -> bool:
        return self.backend != "local"

    @property
    def adapter_rank(self) -> int | None:
        return None if self.full else self.lora_rank


ALGORITHMS = "grpo", "dr-grpo", "dapo", "rloo", "gspo", "cispo", "distillation"
"""The names of the trainer's `PRESETS`, which take too long to import for the help."""

_RL_LORA_LR, _RL_FULL_LR = 1e-4, 5e-6
_RETIRE_AFTER = 3


@dataclass(frozen=True, eq=False, repr=False)
class RlSettings(TrainingSettings):
    """The hyperparameters of `train`, which must match on resume."""

    tasks_per_step: int = _count(defaults.TASKS_PER_STEP, "Tasks in each RL update.")
    samples: int = _samples(defaults.SAMPLES)
    max_tokens: int | None = _max_tokens()
    temperature: float = setting(1.0, "T", "For sampling.", check_positive)
    lr: float | None = _learning_rate(_RL_LORA_LR, _RL_FULL_LR)
    algorithm: str | None = setting(
        None,
        "NAME",
        f"{', '.join(ALGORITHMS[:-1])} or {ALGORITHMS[-1]}. "
        "[default: grpo, or distillation with --teacher]",
    )
    advantage: Callable[..., Any] | str | None = setting(
        None, "FILE.py:NAME", "Your own advantage function."
    )
    loss: Callable[..., Any] | str | None = setting(None, "FILE.py:NAME", "Your own loss function.")
    kl: float = setting(0.0, "X", "Weight of the KL to the starting model.", check_not_negative)
    entropy: float = setting(0.0, "X", "Weight of the entropy bonus.", check_not_negative)
    teacher: str | Path | None = setting(
        None, "NAME", "Distil this local model, with the same tokenizer."
    )
    retire_after: int | None = setting(
        None,
        "N",
        "Retire a task once every sample has solved it N times in a row; 0 for never. "
        f"[default: {_RETIRE_AFTER}, or 0 with --teacher]",
        check_not_negative,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(retire_after=self.retirement_streak)
        if not 0 <= self.seed < 2**63:
            raise InputError(f"seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if self.retire_after and self.teacher is not None:
            raise InputError(
                "--retire-after does not go with --teacher: a solved task still teaches."
            )
        if self.samples < 2 and self.compares_rewards:
            raise InputError(
                "samples must be 2 or more, not 1: a step learns by comparing a task's samples."
            )

    @property
    def learning_rate(self) -> float:
        return self.lr or (_RL_FULL_LR if self.full else _RL_LORA_LR)

    @property
    def retirement_streak(self) -> int | None:
        """None if no task is ever retired."""
        unset = self.retire_after is None and self.teacher is None
        return _RETIRE_AFTER if unset else self.retire_after or None

    @property
    def compares_rewards(self) -> bool:
        """Whether a task teaches only if its samples get different rewards."""
        return self.teacher is None and self.advantage is None


_USUAL_STALENESS, _MAX_STALENESS = 4, 64


@dataclass(frozen=True, eq=False, repr=False)
class RunOptions(Settings):
    """The options of one invocation of `train`, which may change on resume."""

    steps: int = _count(defaults.STEPS, "Updates in all. Raise it to extend a run.")
    eval_every: int | None = _count(None, "Evaluate every N steps, and keep the best in best/.")
    max_minutes: float | None = setting(
        None, "M", "Begin no step after this long; save and evaluate.", check_positive
    )
    log: str | Sequence[str] = setting((), "NAME", "Also log to tensorboard or wandb. Repeatable.")
    overlap: bool = _switch("Go on sampling while the weights are updated.")
    max_staleness: int | None = _count(
        None, f"With --overlap: updates that a rollout may lag by. [default: {_USUAL_STALENESS}]"
    )
    concurrency: int = _concurrency(defaults.TRAIN_CONCURRENCY)
    allow_code_change: bool = _allow_code_change()
    limits: Limits = field(default_factory=Limits)
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.max_staleness is not None and not self.overlap:
            raise InputError("--max-staleness goes with --overlap. Without it, nothing is stale.")
        super().__post_init__()
        if self.staleness_bound > _MAX_STALENESS:
            raise InputError(f"max_staleness must be at most {_MAX_STALENESS}.")

    @property
    def staleness_bound(self) -> int:
        """0 without overlap, where sampling and training alternate."""
        return (self.max_staleness or _USUAL_STALENESS) if self.overlap else 0

    @property
    def trackers(self) -> tuple[str, ...]:
        return _listed(self.log)

    @property
    def out_of_time(self) -> bool:
        minutes = (time.monotonic() - self.started) / 60
        return self.max_minutes is not None and minutes >= self.max_minutes

    def describe(self) -> dict[str, Any]:
        own = self.as_keywords() | {"max_staleness": self.staleness_bound, "log": self.trackers}
        return {k: v for k, v in own.items() if v and k != "overlap"} | asdict(self.limits)


@dataclass(frozen=True, eq=False, repr=False)
class ServerOptions(Settings):
    """The inference servers that sample for `train`. With none, the back end samples."""

    base_url: str | Sequence[str] | None = setting(
        None, "URL", "Sample on this vLLM or SGLang server. Repeat it for replicas."
    )
    api_key: str | None = _api_key()
    ray: bool | str = _ray()

    @property
    def urls(self) -> tuple[str, ...]:
        return _listed(self.base_url)


SFT_MIN_STEPS, SFT_PASSES, SFT_BATCH_TOKENS = 20, 2, 2048
_SFT_LORA_LR, _SFT_FULL_LR = 1e-3, 2e-5


@dataclass(frozen=True, eq=False, repr=False)
class SftSettings(TrainingSettings):
    """The hyperparameters of `sft`. Of these, only `steps` may change on resume."""

    steps: int | None = _count(
        None,
        f"Updates. [default: {SFT_PASSES} passes, or {SFT_MIN_STEPS} steps if more, "
        "unless the validation loss rises]",
    )
    batch_size: int | None = _count(
        None,
        f"Conversations behind a supervised update. [default: about {SFT_BATCH_TOKENS} tokens]",
    )
    lr: float | None = _learning_rate(_SFT_LORA_LR, _SFT_FULL_LR)
    drop_system: bool = _switch("Train and serve without the system prompt that all logs have.")

    @property
    def learning_rate(self) -> float:
        return self.lr or (_SFT_FULL_LR if self.full else _SFT_LORA_LR)


@dataclass(frozen=True, eq=False, repr=False)
class LogFilters(Settings):
    """Which of a run's conversations are trained on."""

    min_reward: float | None = setting(None, "R", "Only conversations with at least this reward.")
    max_logged_turns: int | None = _count(None, "Only conversations of at most N assistant turns.")
    drop_errors: bool = _switch("Leave out conversations with a failed or broken call.")
    call_type: str | None = setting(None, "NAME", "Only this call type, as `import` names it.")


@dataclass(frozen=True, eq=False, repr=False)
class ImportSettings(Settings):
    """How log files are read."""

    tools: str | Path | None = setting(
        None,
        "FILE",
        "The current tool schemas. Calls that they reject are not learned. "
        "[default: as logged, or inferred]",
    )
    score: str | None = setting(
        None, "NAME", "The logged score to take as the reward. [default: reward or score]"
    )
    mask_contacts: bool = _switch("Replace e-mail addresses and phone numbers, consistently.")


@dataclass(frozen=True, eq=False, repr=False)
class DistillOptions(Settings):
    """The options of `distill` itself, which may change on resume."""

    plan: bool = _switch("Print the plan, and train nothing.")
    max_minutes: float = setting(
        60.0, "M", "The plan fits the whole command into this.", check_positive
    )
    logged_price: Sequence[float] | None = setting(
        None,
        "IN,OUT[,CACHED]",
        "As --price, for the logged model. [default: its logged cost or list price]",
    )
    margin: float = setting(
        defaults.MARGIN,
        "REWARD",
        "The largest drop in reward that you accept: 0.05 is 5 points.",
        _check_margin,
    )
    always_defer: str | Sequence[str] | None = setting(
        None, "TOOL", "Never hand a call to this tool over to the small model. Repeatable."
    )


EVAL = *ModelSettings.declared(), *EvalSettings.declared()
TRAIN = *RlSettings.declared(), *RunOptions.declared(), *ServerOptions.declared()
SFT = *SftSettings.declared(), *LogFilters.declared()
SFT_CALL_TIMEOUT = Limits.one("call_timeout", help="Time limit for a Tinker request.")

_SIZED_BY_THE_PLAN = {
    "sft_steps": "Supervised updates.",
    "steps": "RL updates; 0 for none.",
    "tasks_per_step": "Tasks in each RL update.",
    "samples": "Rollouts for each of those.",
    "max_tokens": "Token limit for one turn.",
    "eval_limit": "Tasks on each held-out side.",
}


def name_in_distill(sft_name: str) -> str:
    """An SFT setting gets a prefix where RL has another setting of that name."""
    own = sft_name not in TrainingSettings.__dataclass_fields__
    return f"sft_{sft_name}" if own and any(each.name == sft_name for each in TRAIN) else sft_name


def _distill_settings() -> list[Setting]:
    sft = [replace(each, name=name_in_distill(each.name)) for each in SFT]
    prices = EvalSettings.one("price"), EvalSettings.one("price_per_hour")
    # Its own `max_minutes` comes last, and so replaces that of `train`.
    listed = *ImportSettings.declared(), *sft, *TRAIN, *prices, *DistillOptions.declared()
    found = {each.name: each for each in listed}
    for name, stage in (("sft_lr", "Supervised"), ("lr", "RL's")):
        found[name] = replace(found[name], help=f"{stage} {found[name].help.lower()}")
    for name, help in _SIZED_BY_THE_PLAN.items():
        planned = f"{help} [default: from the plan]"
        found[name] = replace(found[name], type=int | None, default=None, help=planned)
    return list(found.values())


DISTILL = _distill_settings()
