"""The examples for the real OpenAI Agents SDK and the real LangGraph."""

import pytest

import pentagym as pg
from bench.common import ROOT, run, venv_of
from compat.agent_presets import is_one_sequence, tool_results

# The three tasks get a policy that solves it, one that never stops, and one that invents a tool.
EVALUATE = """
import sys
import pentagym as pg

def multiply(a, b):
    return {"name": "multiply", "arguments": f'{{ "a" : {a},  "b" : {b} }}'}

def script(messages):
    prompt = next(message.content for message in messages if message.role == "user")
    if "102" in prompt:
        return multiply(1, 1)
    if messages[-1].role == "tool":
        return messages[-1].content
    return [multiply(1, 2), multiply(101, 389)] if "101" in prompt else {"name": "divide"}

pg.evaluate(sys.argv[1], pg.ScriptedModel(script), out=sys.argv[2], limit=3)
"""


@pytest.mark.parametrize("example", ["agents_sdk.py", "langgraph_agent.py"])
def test_the_example_is_recorded_as_one_branch_and_scored(example, tmp_path):
    python = venv_of("agent-sdks", with_pentagym=True) / "bin" / "python"
    run([python, "-c", EVALUATE, ROOT / "examples" / "agents" / example, tmp_path], timeout=600)
    solved, endless, mistaken = sorted(pg.read_rollouts(tmp_path), key=lambda r: r.task.prompt)
    assert (solved.status, solved.reward) == ("finished", 1), solved.error
    assert tool_results(solved) == ["2", "39289"]
    assert (endless.status, endless.reward, len(endless.turns)) == ("out_of_turns", 0, 6)
    assert (mistaken.status, mistaken.reward) == ("finished", 0), mistaken.error
    assert all(map(is_one_sequence, (solved, endless, mistaken)))
