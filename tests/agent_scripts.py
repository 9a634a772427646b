"""A sampler that follows a script, to see which token ids an outside agent's calls lead to."""

import json
import tempfile

from chat_tokenizers import renderer_of, tokenizer_of

import pentagym as pg
from pentagym.models.protocols import Sample
from pentagym.models.token_model import TokenModel
from pentagym.trainer.sequences import sequences_of


def tool_call(name, /, **arguments):
    """Spaced as no JSON writer would, so that an echo differs from it."""
    text = json.dumps(arguments, separators=(" ,  ", " :  "))
    return f'<tool_call>{{"name": "{name}", "arguments": {text}}}</tool_call>'


class ScriptedSampler:
    """`script` is the texts to sample in turn, or a function of the prompt's text.

    It spells each one a character at a time. Tokenizing it again would merge "he", and be seen.
    """

    def __init__(self, script):
        self.tokenizer = tokenizer_of("hermes")
        self.model = TokenModel("scripted", renderer_of("hermes"), self)
        self.calls = []  # the prompt's ids, and the sampled ones
        self.settings = []
        self._script = script

    async def sample(self, prompt_ids, sampling, stop_ids):
        if callable(self._script):
            text = self._script(self.tokenizer.decode(prompt_ids))
        else:
            text = self._script[len(self.calls)]
        pieces = [*text.replace("he", "h\0e").split("\0"), "<|im_end|>"]
        whole = [i for p in pieces for i in self.tokenizer.encode(p, add_special_tokens=False)]
        ids = whole[: sampling.max_tokens]
        self.calls.append((list(prompt_ids), ids))
        self.settings.append(sampling)
        return Sample(ids, [-0.5] * len(ids), "end" if ids == whole else "token_limit")

    async def close(self):
        pass

    def run(self, env, **options):
        """The one rollout, as read back from its run folder, checked against what was sampled."""
        with tempfile.TemporaryDirectory() as out:
            pg.evaluate(env, self.model, out=out, limit=1, limits=LIMITS, **options)
            (rollout,) = pg.read_rollouts(out)
        assert sorted(trained_calls(rollout)) == sorted(self.calls), rollout.error
        return rollout


LIMITS = pg.Limits(max_failures=1, rollout_timeout=600)


def trained_calls(rollout):
    """Each stretch of ids that the trainer would learn from, with the ids before it."""
    calls = []
    for sequence in sequences_of(rollout, 1.0):
        trained = set(sequence.trained)
        starts = sorted(at for at in trained if at - 1 not in trained)
        ends = sorted(at + 1 for at in trained if at + 1 not in trained)
        pairs = zip(starts, ends, strict=True)
        calls += [(sequence.ids[:start], sequence.ids[start:end]) for start, end in pairs]
    return calls
