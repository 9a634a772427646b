"""The real mini-swe-agent, in the sandbox, against a scripted sampler."""

from agent_scripts import ScriptedSampler, tool_call

from compat.agent_presets import FIXED, TASK, is_one_sequence, tool_results
from pentagym.environment.presets import with_harness
from pentagym.envs import code_repair

REPAIR = with_harness(code_repair.env, "mini-swe-agent")
WRITE = tool_call("bash", command=f"cat > solution.py <<'END'\n{FIXED}END")
SUBMIT = tool_call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")


def test_it_repairs_the_code_in_one_token_sequence():
    look = "<think>Look at the file.</think>Reading. " + tool_call(
        "bash", command="cat solution.py"
    )
    rollout = ScriptedSampler([look, WRITE, "I fixed the bug." + SUBMIT]).run(REPAIR)
    assert (rollout.status, rollout.reward, rollout.reply) == ("finished", 1, "I fixed the bug.")
    assert len(rollout.turns) == 3 and is_one_sequence(rollout)
    assert TASK.prompt in rollout.messages[1].content
    assert FIXED.partition("(")[0] in tool_results(rollout)[0]


def test_a_reply_that_it_throws_away_is_a_branch_and_is_still_trained():
    rollout = ScriptedSampler([WRITE, "No call here.", SUBMIT]).run(REPAIR)
    assert [turn.parent for turn in rollout.turns] == [None, 0, 0]
    assert (rollout.status, rollout.reward) == ("finished", 1)


def test_a_policy_that_never_calls_a_tool_scores_zero():
    rollout = ScriptedSampler(lambda prompt: "It looks right to me.").run(REPAIR)
    assert (rollout.status, rollout.reward) == ("finished", 0)
