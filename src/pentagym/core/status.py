"""How a rollout can end."""

from enum import StrEnum


class Status(StrEnum):
    # The policy caused these. They are scored, though a logged rollout may lack its score.
    FINISHED = "finished"
    OUT_OF_TURNS = "out_of_turns"
    OUT_OF_TOKENS = "out_of_tokens"
    OUT_OF_CONTEXT = "out_of_context"
    OUT_OF_TIME = "out_of_time"
    # These have no reward. Each is an outage, or a crash if the rollout says so.
    MODEL_FAILED = "model_failed"
    SANDBOX_FAILED = "sandbox_failed"
    HARNESS_FAILED = "harness_failed"
    REWARD_FAILED = "reward_failed"
    TIMED_OUT = "timed_out"

    @property
    def failed(self) -> bool:
        return self not in _SCORED


_SCORED = {
    Status.FINISHED,
    Status.OUT_OF_TURNS,
    Status.OUT_OF_TOKENS,
    Status.OUT_OF_CONTEXT,
    Status.OUT_OF_TIME,
}
