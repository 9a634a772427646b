"""Train on an environment with Unsloth's GRPOTrainer. See docs/trainers.md."""

from pathlib import Path
from typing import Any

from pentagym.bridges import trl
from pentagym.bridges.trainers.single_turn import SingleTurn
from pentagym.bridges.trainers.versions import check_version
from pentagym.core.errors import InputError
from pentagym.core.messages import Message
from pentagym.core.settings import Limits
from pentagym.environment.environment import Environment
from pentagym.models.templates.renderer import Renderer

__all__ = ["Bridge", "SingleTurn"]


class Bridge(trl.Bridge):
    """TRL's bridge, with the checks that Unsloth's rewritten trainer calls for."""

    def __init__(
        self,
        env: Environment | str | Path,
        *,
        limits: Limits | None = None,
        concurrency: int | None = None,
    ) -> None:
        for package in ("unsloth", "trl"):
            check_version(package, "On older releases, use pentagym.bridges.unsloth.SingleTurn. ")
        super().__init__(env, limits=limits, concurrency=concurrency)

    def _prepare(self, trainer: Any) -> Renderer:
        renderer = super()._prepare(trainer)
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        in_use = {*renderer.stop_ids, *renderer.prompt_ids([Message("user", "?")])}
        if tokenizer.pad_token_id in in_use:
            raise InputError(
                f"The pad token, {tokenizer.pad_token}, also occurs in conversations. Unsloth "
                "removes it wherever it stands, so the trained tokens would not be the sampled "
                "ones. Set tokenizer.pad_token to a token that the model never uses."
            )
        return renderer
