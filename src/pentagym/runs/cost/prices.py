"""What model calls cost: at given prices, as logged, or at the prices that genai-prices lists."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pentagym.core.errors import InputError
from pentagym.core.rollout import Rollout, Turn, Usage
from pentagym.core.settings import check_not_negative

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

LOGGED = "as logged"
GIVEN = "given"

# Only its maker serves a model with closed weights, so its name alone says what it costs.
_CLOSED = re.compile(r"gpt-(?!oss)|chatgpt-|o\d|claude-|gemini-|grok-")
_RELEASE = re.compile(r"([-@](\d{4}-\d\d-\d\d|\d{8}|latest|0))+$")


@dataclass(frozen=True)
class Prices:
    """Per million tokens, or per hour of a self-hosted model."""

    price_in: float | None = None
    price_out: float | None = None
    price_cached: float | None = None
    price_per_hour: float | None = None

    def __post_init__(self) -> None:
        for price in vars(self).values():
            check_not_negative(price=price)
        if self.price_per_hour is not None and self.price_in is not None:
            raise InputError("Give a price for tokens or a price per hour, not both.")

    @classmethod
    def of(cls, price: Sequence[float] | None, per_hour: float | None = None) -> Self:
        match price:
            case None:
                return cls(price_per_hour=per_hour)
            case (price_in, price_out, *cached) if len(cached) < 2 and None not in price:
                return cls(price_in, price_out, cached[0] if cached else None, per_hour)
        raise InputError(
            f"A price is two numbers, as in (2.5, 10), and a third for cached input, not {price!r}."
        )

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> Self:
        return cls(*(settings.get(field.name) for field in fields(cls)))


class Cost(NamedTuple):
    """A range, as the price of cached tokens may be unknown."""

    low: float = 0.0
    high: float = 0.0
    sources: frozenset[str] = frozenset()
    """The prices used, and their source."""

    @classmethod
    def exactly(cls, amount: float, source: str) -> Self:
        return cls(amount, amount, frozenset([source]))

    @property
    def amount(self) -> float | None:
        return self.low if self.sources and self.low == self.high else None

    @property
    def range(self) -> tuple[float, float] | None:
        return None if self.low == self.high else (self.low, self.high)

    @property
    def source(self) -> str | None:
        given_first = sorted(self.sources, key=lambda text: (not text.startswith(GIVEN), text))
        return "; ".join(given_first) or None


def add_costs(one: Cost | None, other: Cost | None) -> Cost | None:
    """The sum, or None if either cost is unknown."""
    if one is None or other is None:
        return None
    sources = one.sources if other.sources <= one.sources else one.sources | other.sources
    return Cost(one.low + other.low, one.high + other.high, sources)


@dataclass(frozen=True)
class Pricing:
    """Prices one run's rollouts."""

    prices: Prices = Prices()
    model: str | None = None
    base_url: str | None = None
    """None for a model that ran on this machine, which has no list price."""

    def of_time(self, seconds: float | None) -> Cost | None:
        if seconds is None or (rate := self.prices.price_per_hour) is None:
            return None
        return Cost.exactly(rate * seconds / 3600, f"{GIVEN}: {rate:g} an hour")

    def of_tokens(self, rollout: Rollout) -> Cost | None:
        """Given prices take precedence over the logged cost, unless they omit cached tokens."""
        prices, turns = self.prices, rollout.turns
        if rollout.cost is not None:
            cached = any(turn.usage and turn.usage.cached_tokens for turn in turns)
            counted = prices.price_in is not None and all(turn.usage for turn in turns)
            if not counted or (cached and prices.price_cached is None):
                return Cost.exactly(rollout.cost, LOGGED)
        total: Cost | None = Cost()
        for turn in turns:
            total = add_costs(total, self._of_call(turn))
        return total

    def _of_call(self, turn: Turn) -> Cost | None:
        if (usage := turn.usage) is None:
            return None
        price_in, price_out = self.prices.price_in, self.prices.price_out
        if price_in is None or price_out is None:
            listed = self._listed(turn)
            return listed and listed.cost(usage)
        source = f"{GIVEN}: {_rates(price_in, price_out, self.prices.price_cached)}"
        low, high, how = self._prompt_cost(turn, usage, price_in)
        reply = usage.completion_tokens * price_out
        return Cost((low + reply) / 1e6, (high + reply) / 1e6, frozenset([source, *how]))

    def _prompt_cost(
        self, turn: Turn, usage: Usage, price_in: float
    ) -> tuple[float, float, list[str]]:
        """The lowest and highest cost, times a million, and how the cache was priced."""
        read, written, price_cached = *_cached(usage), self.prices.price_cached
        listed = self._listed(turn) if written or (read and price_cached is None) else None
        read_ratio, write_ratio = listed.cache_ratios(usage) if listed else (None, None)
        rest = (usage.prompt_tokens - read - written + written * (write_ratio or 1)) * price_in
        how = [f"cache at the ratios of {listed.name}"] if listed and read_ratio else []
        if price_cached is None and read_ratio is not None:
            price_cached = read_ratio * price_in
        if price_cached is None:
            return rest, rest + read * price_in, ["cached input at an unknown price"] * bool(read)
        return rest + read * price_cached, rest + read * price_cached, how

    def _listed(self, turn: Turn) -> "_ListedModel | None":
        if turn.model:
            return _look_up(turn.model, None)
        return _look_up(self.model, self.base_url) if self.model and self.base_url else None


class _ListedModel(NamedTuple):
    """A model in the price list that comes with genai-prices. Nothing is downloaded."""

    provider: str
    model: str
    name: str

    def cost(self, usage: Usage) -> Cost:
        """The cost of one call. A long prompt can put a call in a more expensive tier."""
        found = self._calculate(usage.prompt_tokens, usage.completion_tokens, *_cached(usage))
        return Cost.exactly(float(found.total_price), _describe(self))

    def cache_ratios(self, usage: Usage) -> tuple[float | None, float | None]:
        """What reading and writing the cache cost, where plain input costs 1."""
        size = usage.prompt_tokens
        if not (plain := self._calculate(size).input_price):
            return None, None
        read = self._calculate(size, read=size).input_price / plain
        written = self._calculate(size, written=size).input_price / plain
        return float(read) if read < 1 else None, float(written)

    def rates(self) -> str:
        from genai_prices.types import TieredPrices

        listed = self._calculate(0).model_price
        prices = [listed.input_mtok, listed.output_mtok, listed.cache_read_mtok]
        bases = [p.base if isinstance(p, TieredPrices) else p for p in prices]
        text = _rates(float(bases[0] or 0), float(bases[1] or 0), bases[2] and float(bases[2]))
        return text if bases == prices else f"{text}, and more for long prompts"

    def _calculate(
        self, prompt: int, reply: int = 0, read: int = 0, written: int = 0
    ) -> "PriceCalculation":
        import genai_prices

        usage = genai_prices.Usage(
            input_tokens=prompt,
            output_tokens=reply,
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
        return genai_prices.calc_price(usage, self.model, provider_id=self.provider)


@lru_cache(maxsize=256)
def _describe(listed: _ListedModel) -> str:
    from genai_prices import __version__

    return f"genai-prices {__version__} for {listed.name}: {listed.rates()}"


@lru_cache(maxsize=256)
def _look_up(model: str, base_url: str | None) -> _ListedModel | None:
    """Find a model by its provider's address, a prefix as in openai/gpt-4o, or a closed name."""
    prefix, _, name = model.lower().rpartition("/")
    lookups: list[tuple[str, str | None, str | None]] = []
    lookups += (
        [(model.lower(), None, base_url)] if base_url and base_url.startswith("https:") else []
    )
    lookups += [(name, prefix or None, None)] if _CLOSED.match(name) else []
    for given, provider_id, url in lookups:
        from genai_prices.data_snapshot import get_snapshot

        with suppress(LookupError):
            provider, found = get_snapshot().find_provider_model(given, None, provider_id, url)
            # The list matches many names by their start, which would take in a distilled model.
            if not found.is_match(f"{given}-x") or _family(given) == _family(found.id):
                return _ListedModel(provider.id, given, f"{provider.name} {found.id}")
    return None


def _family(name: str) -> str:
    return _RELEASE.sub("", name.lower().replace(".", "-"))


def _cached(usage: Usage) -> tuple[int, int]:
    """Cache tokens read and written, capped: logs may claim more than the prompt held."""
    read = min(usage.cached_tokens, usage.prompt_tokens)
    return read, min(usage.cache_write_tokens, usage.prompt_tokens - read)


def _rates(price_in: float, price_out: float, cached: Any) -> str:
    third = "" if cached is None else f", {cached:g} cached"
    return f"{price_in:g} in, {price_out:g} out{third} per million tokens"
