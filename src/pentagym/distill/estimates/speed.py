"""How fast a model trains and samples: as `timing` measures it, or as assumed of a service."""

from dataclasses import dataclass

from pentagym.distill.estimates.workload import Work

_FORWARD_SHARE = 0.4  # of a forward and a backward pass, where only adapters learn


@dataclass(frozen=True)
class Rates:
    """Seconds for a training pass."""

    step: float
    token: float
    pair: float
    """For a token attending to an earlier one, in all layers."""
    target: float
    longest: int
    """All but this many last tokens of a sequence have their forward pass computed twice."""
    token_bytes: int

    def seconds(self, work: Work, steps: int) -> float:
        recomputed = _FORWARD_SHARE * work.share_over(self.longest)
        return steps * self.step + self._once(work) * (1 + recomputed)

    def forward_seconds(self, work: Work) -> float:
        return _FORWARD_SHARE * self._once(work)

    def _once(self, work: Work) -> float:
        return work.tokens * self.token + work.pairs * self.pair + work.targets * self.target


@dataclass(frozen=True)
class Speed:
    sft: Rates
    rl: Rates
    prefill_token: float
    prefill_pair: float
    decode_step: float
    """Seconds for a decoding step, however few rollouts are left."""
    decode_token: float
    """Seconds for each token of a step, after a prompt like the logs'."""
    shares_prefixes: bool
    context: int
    load_seconds: float
    loaded_bytes: int
    """The size of this process, with the model in it."""
    machine_bytes: int
    cache_nodes: int
    node_bytes: int
    pass_tokens: int
    weight_bytes: int = 0
    teacher_bytes: int = 0
    state_bytes: int = 0
    """The most that a hybrid model's recurrent states take in sampling."""
    packed_bytes: int = 0
    """The copy of the weights that a CPU samples from."""
    kept_nodes: int = 0
    """How many tokens' activations the sampler keeps for RL's training pass."""
    kept_bytes: int = 0
    """For each of those, while they fit whole."""
    kept_budget: int = 0
    """The most for all of them."""
    image: float = 0.0
    """Seconds for an image to go through the vision tower."""

    def sampling_seconds(self, prompts: Work, tokens: float, steps: float) -> float:
        prefill = prompts.tokens * self.prefill_token + prompts.pairs * self.prefill_pair
        return prefill + tokens * self.decode_token + steps * self.decode_step


def of_a_service(context: int) -> Speed:
    """Round figures for a mid-sized model on GPUs. Timing a service would be billed."""
    rates = Rates(step=5.0, token=1e-4, pair=0.0, target=0.0, longest=context, token_bytes=0)
    return Speed(
        sft=rates,
        rl=rates,
        prefill_token=2e-5,
        prefill_pair=0.0,
        decode_step=0.03,
        decode_token=2e-4,
        shares_prefixes=False,
        context=context,
        load_seconds=3.0,
        loaded_bytes=0,
        machine_bytes=0,
        cache_nodes=0,
        node_bytes=0,
        pass_tokens=0,
    )
