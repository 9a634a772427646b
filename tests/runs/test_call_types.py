"""What is kept of each model call, and how calls are told apart."""

import json

import pytest
from logged_agent import imported, said

import pentagym as pg
from pentagym.core.rollout import Usage
from pentagym.runs.logs.call_types import breakdown, breakdown_lines, own_name
from pentagym.traces.shapes.replies import read_usage
from pentagym.traces.shapes.requests import read_response_format

START, END, SECONDS = "2026-01-01T00:00:00Z", "2026-01-01T00:00:01.5Z", 1767225600
ASKED, REPLY = [said("user", "Route this.")], said("assistant", "billing")
AS_JSON = {"response_format": {"type": "json_object"}}
USAGE = {"prompt_tokens": 100, "completion_tokens": 5}
CACHED = USAGE | {"prompt_tokens_details": {"cached_tokens": 60}}
RESPONSE = {"choices": [{"message": REPLY}], "usage": CACHED}
TIMES = {"name": "router", "start_time": START, "end_time": END}
ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.input.messages": json.dumps(ASKED),
    "gen_ai.output.messages": json.dumps([REPLY]),
    "gen_ai.output.type": "json",
    "gen_ai.usage.input_tokens": 100,
    "gen_ai.usage.output_tokens": 5,
    "gen_ai.usage.cache_read.input_tokens": 60,
}
JAEGER = {"traceID": "t", "spanID": "s", "operationName": "router", "duration": 1_500_000}
JAEGER |= {"tags": [{"key": key, "value": value} for key, value in ATTRIBUTES.items()]}
ENVELOPES = {
    "Langfuse": TIMES
    | {"id": "o", "trace_id": "t", "type": "GENERATION", "input": ASKED, "output": REPLY}
    | {"usage_details": {"input": 40, "input_cached_tokens": 60, "output": 5}}
    | {"model_parameters": AS_JSON},
    "LangSmith": TIMES
    | {"id": "r", "run_type": "llm", "inputs": {"messages": ASKED}, "outputs": RESPONSE}
    | {"extra": {"invocation_params": AS_JSON}},
    "LiteLLM": {"call_type": "completion", "messages": ASKED, "response": RESPONSE}
    | {"startTime": SECONDS, "endTime": SECONDS + 1.5, "model_parameters": AS_JSON}
    | {"metadata": {"requester_metadata": {"generation_name": "router"}}},
    "spans": TIMES | {"context": {"trace_id": "t", "span_id": "s"}, "attributes": ATTRIBUTES},
    "Jaeger": {"traceID": "t", "spans": [JAEGER | {"startTime": SECONDS * 10**6}]},
    "requests": TIMES | {"request": {"messages": ASKED} | AS_JSON, "response": RESPONSE},
    "conversations": {"messages": [*ASKED, REPLY], "usage": CACHED, "name": "router"}
    | {"timestamp": START, "latency_ms": 1500}
    | AS_JSON,
}


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_a_calls_name_time_format_and_cached_tokens_are_kept(envelope, tmp_path):
    result, (rollout,) = imported(tmp_path, [ENVELOPES[envelope]])
    (turn,) = rollout.turns
    assert (turn.name, turn.time, turn.seconds) == ("router", SECONDS, 1.5)
    assert (turn.response_format, turn.usage) == ({"type": "json_object"}, Usage(100, 5, 60))
    assert breakdown_lines(result.call_types) == ["router: 1 call, 100% of tokens, median 1.50 s"]
    exported = pg.export(result.out, "atif", out=tmp_path / "atif").out
    again = pg.import_traces(exported, out=tmp_path / "again").out
    assert next(pg.read_rollouts(again)).turns == rollout.turns


APART = {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 10}
BEDROCK = {"cacheReadInputTokens": 60, "cacheWriteInputTokens": 10}
LANGCHAIN = {"input_token_details": {"cache_read": 60, "cache_creation": 10}}


@pytest.mark.parametrize(
    ("counts", "written"),
    [
        ({"input_tokens": 30, "output_tokens": 5} | APART, 10),
        ({"inputTokens": 30, "outputTokens": 5} | BEDROCK, 10),
        (USAGE | APART, 10),
        ({"input_tokens": 100, "output_tokens": 5} | LANGCHAIN, 10),
        ({"input_tokens": 100, "output_tokens": 5, "cached_input_tokens": 60}, 0),
        ({"promptTokenCount": 100, "candidatesTokenCount": 5, "cachedContentTokenCount": 60}, 0),
    ],
)
def test_cached_tokens_are_within_the_prompt_however_they_were_logged(counts, written):
    assert read_usage(counts) == Usage(100, 5, 60, written)


SCHEMA = {"type": "object"}
NAMED = {"type": "json_schema", "json_schema": {"name": "response", "schema": SCHEMA}}


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({"response_format": NAMED}, NAMED),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, NAMED),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, NAMED),
        ({"generationConfig": {"responseJsonSchema": SCHEMA}}, NAMED),
        ({"text": {"format": {"type": "text"}}}, None),
    ],
)
def test_a_response_format_is_spelt_one_way(request_, expected):
    assert read_response_format(request_) == expected


@pytest.mark.parametrize(
    ("logged", "name"),
    [
        *((name, "") for name in ("ChatOpenAI", "OpenAI-generation", "chat gpt-4o", "gpt-4o")),
        *((name, "") for name in ("litellm-acompletion", "ai.generateText.doGenerate", "call_llm")),
        *((name, "") for name in ("ChatGoogleGenerativeAI", "llm-call-17", "ChatOpenRouter")),
        ("router", "router"),
        ("classify_intent", "classify_intent"),
        ("Summarise (ticket 4812)", "Summarise-ticket"),
        ("plan-0b9e7c1a-aaaa-4bbb-8ccc-1234567890ab", "plan"),
    ],
)
def test_a_name_counts_only_for_what_it_says_of_the_call(logged, name):
    assert own_name(logged, "gpt-4o") == name


def test_what_is_filled_into_a_prompt_or_a_name_makes_no_new_type(tmp_path):
    def rows(n):
        word = "".join(chr(97 + int(digit)) for digit in str(n))
        for system in (f"Route for Ann{n} on 2026-01-{n % 28}.", f"Answer from this: {word} ok"):
            messages = [said("system", system), said("user", f"Q {n}"), REPLY]
            yield {"messages": messages, "name": f"{word} {system[0]}", "score": system[0] == "R"}

    result, rollouts = imported(tmp_path, [row for n in range(40) for row in rows(n)])
    found = {(kind.name[:-5], kind.calls, kind.mean_score) for kind in result.call_types}
    assert found == {("route", 40, 1), ("answer", 40, 0)}
    assert breakdown(rollouts) == result.call_types


def test_each_call_of_a_conversation_has_its_own_cost(tmp_path):
    first = ENVELOPES["Langfuse"] | {"total_cost": 1}
    second = first | {"id": "p", "name": "writer", "input": [said("user", "Go")], "total_cost": 9}
    shares = [
        (k.token_share, k.cost_share) for k in imported(tmp_path, [first, second])[0].call_types
    ]
    assert shares == [(0.5, 0.1), (0.5, 0.9)]


def test_a_table_with_other_columns_is_told_which_to_use(tmp_path):
    file, rows = tmp_path / "labels.csv", "Lost my card,card\nWhat rate?,7\n"
    file.write_text(f"text,category\n{rows}")
    with pytest.raises(pg.InputError, match=r"text, category.*prompt and completion"):
        pg.import_traces(file, out=tmp_path / "run")
    file.write_text(f"prompt,completion\n{rows}")
    run = pg.import_traces(file, out=tmp_path / "run").out
    assert [rollout.reply for rollout in pg.read_rollouts(run)] == ["card", "7"]
