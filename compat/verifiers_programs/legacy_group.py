"""A group within a group, of environments that verifiers would each give a false 0."""

import openai
import verifiers as vf
from datasets import Dataset


class Flaky(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        raise TimeoutError


def judged_by(*urls):
    async def judged(completion):
        for url in urls:
            async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as judge:
                try:
                    asked = [{"role": "user", "content": "Say yes"}]
                    reply = await judge.chat.completions.create(model="m", messages=asked)
                except openai.APIError:
                    continue
            return float(reply.choices[0].message.content == "yes")
        return 0.0

    return vf.Rubric(funcs=[judged])


def load_environment(judge: str, dead: str, word: str | None = None):
    def make(kind=vf.SingleTurnEnv, **options):
        rows = Dataset.from_list([{"question": "Say \\boxed{7}", "answer": "7"}])
        return kind(dataset=rows, **options)

    (broken := vf.MathRubric()).executor.shutdown()
    plain = vf.Rubric(funcs=[lambda completion: float(word == "17")])
    rubrics = [plain, judged_by(dead, judge), judged_by(dead), broken, None]
    envs = [*(make(rubric=rubric) for rubric in rubrics), make(Flaky, rubric=plain)]
    return vf.EnvGroup([vf.EnvGroup(envs)], env_names=["inner"])
