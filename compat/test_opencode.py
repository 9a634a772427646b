"""The real OpenCode, in the sandbox, against a scripted sampler."""

from agent_scripts import ScriptedSampler, tool_call

import pentagym as pg
from compat.agent_presets import FIXED, TASK, is_one_sequence, tool_results
from pentagym.core.errors import LimitReached
from pentagym.core.status import Status
from pentagym.environment.presets import with_harness
from pentagym.envs import code_repair

REPAIR = with_harness(code_repair.env, "opencode")
WRITE = tool_call("write", filePath="/work/solution.py", content=FIXED)


def test_it_repairs_the_code_in_one_token_sequence_although_it_rewrites_calls():
    sampler = ScriptedSampler(
        [
            "<think>Look at the file.</think>Reading the file. "
            + tool_call("read", filePath="/work/solution.py")
            + tool_call("Bash", command="echo 'héllo'; cat /proc/net/dev | cut -d: -sf1"),
            tool_call("no_such_tool", x=1),
            '<tool_call>{"name": "bash", "arguments": {"command": </tool_call>',
            WRITE,
            "I fixed the bug.",
        ]
    )
    rollout = sampler.run(REPAIR)
    assert (rollout.status, rollout.reward, rollout.reply) == ("finished", 1, "I fixed the bug.")
    assert len(rollout.turns) == 5 and is_one_sequence(rollout)
    assert rollout.messages[1].content.endswith(TASK.prompt)
    assert tool_results(rollout)[1].split() == ["héllo", "lo"]


def test_a_sub_agent_forks_and_the_main_branch_goes_on():
    job = tool_call("task", description="Fix", prompt="Fix the file.", subagent_type="general")
    rollout = ScriptedSampler([job, WRITE, "The helper is done.", "All done."]).run(REPAIR)
    assert [turn.parent for turn in rollout.turns] == [None, None, 1, 0]
    assert (rollout.reward, rollout.reply) == (1, "All done.")


def test_the_turn_budget_stops_it_and_its_work_is_scored():
    rollout = ScriptedSampler(
        [WRITE, *(tool_call("bash", command=f"echo {n}") for n in range(7))]
    ).run(REPAIR)
    assert (rollout.status, rollout.reward, len(rollout.turns)) == ("out_of_turns", 1, 8)
    assert [message.content.strip() for message in rollout.tail] == ["6"]


def test_a_command_that_wants_too_much_memory_fails_alone_and_no_fix_scores_zero():
    greedy = tool_call("bash", command="python3 -c 'bytes(1) * 3_000_000_000'")
    rollout = ScriptedSampler([greedy, "I give up."]).run(REPAIR)
    assert (rollout.status, rollout.reward) == ("finished", 0)
    assert "MemoryError" in tool_results(rollout)[0]


def test_a_full_context_is_scored_although_it_exits_with_an_error():
    def script(prompt):
        if "Wrote file" in prompt:
            raise LimitReached(Status.OUT_OF_CONTEXT)
        return WRITE

    rollout = ScriptedSampler(script).run(REPAIR)
    assert (rollout.status, rollout.reward, len(rollout.turns)) == ("out_of_context", 1, 1)


class Notes:
    def __init__(self):
        self.lines = []

    @pg.tool
    def note(self, text: str) -> int:
        """Add a line."""
        self.lines.append(text)
        return len(self.lines)

    @pg.tool
    def read(self) -> str:
        """OpenCode has a tool of this name too."""
        return " ".join(self.lines)


def test_it_gets_an_environments_tools_under_their_own_names():
    def reward(rollout):
        names = [call.name for call in rollout.tool_calls]
        return rollout.state.lines == ["a"] and names == ["note", "read"]

    env = pg.Environment(["Take a note."], harness=pg.ToolLoop(Notes), reward=reward)
    sampler = ScriptedSampler([tool_call("note", text="a"), tool_call("read"), "Noted."])
    rollout = sampler.run(with_harness(env, "opencode"))
    assert (rollout.reward, tool_results(rollout)) == (1, ["1", "a"])
    assert is_one_sequence(rollout)
