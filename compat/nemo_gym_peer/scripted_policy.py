"""One policy for every environment. It knows the answers, and on every other task it errs."""

import json
import re

from pentagym.core.messages import Message, ToolCall
from pentagym.tasks.rows import read_prompt


class ScriptedPolicy:
    def __init__(self, rows_by_server):
        self.plans = {}
        for server, rows in rows_by_server.items():
            for index, row in enumerate(rows):
                prompt = tuple(read_prompt(row["responses_create_params"]))
                self.plans[prompt] = PLANS[server](row, right=index % 2 == 0)

    def __call__(self, messages):
        first = next((n for n, m in enumerate(messages) if m.role == "assistant"), len(messages))
        opening, turn = tuple(messages[:first]), sum(m.role == "assistant" for m in messages)
        plan = self.plans.get(opening) or _sums(opening[-1].content)
        if plan is None:
            return None
        results = [m.content for m in messages if m.role == "tool"]
        step = plan[turn](results) if callable(plan[turn]) else plan[turn]
        if isinstance(step, str):
            return Message("assistant", step)
        calls = [ToolCall(f"call_{turn}_{n}", *call) for n, call in enumerate(step)]
        return Message("assistant", tool_calls=tuple(calls))


def _sums(prompt):
    if not (found := re.fullmatch(r"Add (\d+) and 2\.", prompt)):
        return None
    number = int(found[1])
    call = ("add", json.dumps({"a": number, "b": 2 + number % 2}))
    return [[call] * (1 + (number > 13)), lambda results: results[-1]]


def _workplace(row, right):
    calls = [[(call["name"], call["arguments"])] for call in row["ground_truth"]]
    look = [("company_directory_find_email_address", '{"name": "carlos"}')]
    return [look, *(calls if right else calls[1:]), "Done."]


def _mcqa(row, right):
    wrong = "A" if row["expected_answer"] != "A" else "B"
    return [f"\\boxed{{{row['expected_answer'] if right else wrong}}}"]


def _multi_step(row, right):
    """The values come from the tool's replies, so those must arrive intact."""
    words = row["expected_synonyms"] if right else [row["minefield_label"]]

    def extract(results):
        values = [json.loads(result)["synonym_value"] for result in results]
        return [("extract_synonym_values", json.dumps({"synonym_values": values}))]

    return [[("get_synonym_value", json.dumps({"synonym": w})) for w in words], extract, "Done."]


def _multi_turn(row, right):
    return ["Let me see."] * len(row["follow_ups"]) + [row["expected_answer"] if right else "Pass."]


PLANS = {
    "workplace_assistant": _workplace,
    "mcqa": _mcqa,
    "example_multi_step": _multi_step,
    "example_multi_turn_gymnasium": _multi_turn,
}
