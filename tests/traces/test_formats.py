"""The same conversation in every envelope and every shape of message must read the same."""

import copy
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from logged_agent import (
    ANSWER,
    ARGUMENTS,
    ASK,
    CALL,
    CHAT,
    FUNCTION,
    RESULT,
    SCHEMA,
    SYSTEM,
    TOOLS,
    assert_is_the_chat,
    exchanges,
    imported,
    said,
)

import pentagym as pg
from pentagym.traces import import_traces

J = json.dumps
STEPS = [(CHAT[:2], CALL), (CHAT[:4], ANSWER)]
FOUND, TEXT = RESULT["content"], ANSWER["content"]


def steps(system, ask, call, result, answer):
    return [([*system, ask], call), ([*system, ask, call, result], answer)]


def chat():
    return [({"messages": m, "tools": TOOLS}, {"choices": [{"message": r}]}) for m, r in STEPS]


def chat_stream():
    def chunks(*deltas):
        return [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]

    start = {"index": 0, "id": "c1", "function": {"name": "find", "arguments": '{"order'}}
    rest = {"index": 0, "function": {"arguments": '": "A1"}'}}
    events = "".join(
        f"data: {J(c)}\n\n" for c in chunks({"content": TEXT[:4]}, {"content": TEXT[4:]})
    )
    replies = [chunks({"tool_calls": [start]}, {"tool_calls": [rest]}), events + "data: [DONE]"]
    return [(request, reply) for (request, _), reply in zip(chat(), replies, strict=True)]


def legacy_functions():
    call = {"role": "assistant", "function_call": CALL["tool_calls"][0]["function"]}
    pairs = steps([SYSTEM], ASK, call, said("function", FOUND), ANSWER)
    return [({"messages": m, "functions": [FUNCTION]}, r) for m, r in pairs]


ITEM = {"type": "function_call", "id": "fc", "call_id": "c1", "name": "find"}
ITEM["arguments"] = J(ARGUMENTS)
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": FOUND}
SPOKEN = {"type": "message"} | said("assistant", [{"type": "output_text", "text": TEXT}])
FLAT_TOOLS = [{"type": "function"} | FUNCTION]


def responses():
    head = {"object": "response", "instructions": "Help.", "tools": FLAT_TOOLS}
    thought = {"type": "reasoning", "summary": []}
    pairs = steps([], ASK, ITEM, OUTPUT, SPOKEN)
    return [({"model": "m", "input": m}, head | {"output": [thought, r]}) for m, r in pairs]


def stateful_responses():
    head = {"model": "m", "instructions": "Help.", "tools": FLAT_TOOLS}
    return [
        (head | {"input": ASK["content"]}, {"id": "r1", "output": [ITEM]}),
        (
            head | {"input": [OUTPUT], "previous_response_id": "r1"},
            {"id": "r2", "output": [SPOKEN]},
        ),
    ]


USE = said("assistant", [{"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS}])
USED = said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": FOUND}])


def anthropic():
    tool = {"name": "find", "description": "Find an order.", "input_schema": SCHEMA}
    head = {"system": [{"type": "text", "text": "Help."}], "tools": [tool]}
    return [(head | {"messages": m}, r) for m, r in steps([], ASK, USE, USED, ANSWER)]


def anthropic_stream():
    def events(block, delta):
        return [
            {"type": "message_start", "message": {"role": "assistant"}},
            {"type": "content_block_start", "content_block": block},
            {"type": "content_block_delta", "delta": delta},
            {"type": "content_block_stop"},
        ]

    call = events(USE["content"][0] | {"input": {}}, {"partial_json": J(ARGUMENTS)})
    replies = [call, events({"type": "text"}, {"text": TEXT})]
    return [(request, reply) for (request, _), reply in zip(anthropic(), replies, strict=True)]


def gemini(wrap=lambda reply: {"candidates": [{"content": reply}]}):
    def part(role, **fields):
        return {"role": role, "parts": [fields]}

    call = part("model", functionCall={"name": "find", "args": ARGUMENTS})
    found = part("user", function_response={"name": "find", "response": FOUND})
    schema = {"type": "OBJECT", "properties": {"order": {"type": "STRING"}}}
    tools = [{"function_declarations": [FUNCTION | {"parameters": schema}]}]
    config = {"system_instruction": "Help.", "tools": tools}
    pairs = steps([], part("user", text=ASK["content"]), call, found, part("model", text=TEXT))
    return [({"config": config, "contents": m}, wrap(r)) for m, r in pairs]


def google_adk():
    return gemini(lambda reply: {"content": reply, "finish_reason": "STOP"})


def bedrock():
    call = said("assistant", [{"toolUse": {"toolUseId": "c1", "name": "find", "input": ARGUMENTS}}])
    found = said("user", [{"toolResult": {"toolUseId": "c1", "content": [{"text": FOUND}]}}])
    spec = {"name": "find", "description": "Find an order.", "inputSchema": {"json": SCHEMA}}
    head = {"system": [{"text": "Help."}], "toolConfig": {"tools": [{"toolSpec": spec}]}}
    pairs = steps([], ASK, call, found, ANSWER)
    return [(head | {"messages": m}, {"output": {"message": r}}) for m, r in pairs]


def langchain():
    def saved(kind, content, **fields):
        return {"lc": 1, "id": ["langchain", kind], "kwargs": {"content": content} | fields}

    system = {"type": "system", "data": {"content": "Help."}}
    call = saved("AIMessage", "", tool_calls=[{"name": "find", "args": ARGUMENTS, "id": "c1"}])
    found = saved("ToolMessage", FOUND, tool_call_id="c1")
    pairs = steps(
        [system], saved("HumanMessage", ASK["content"]), call, found, saved("AIMessageChunk", TEXT)
    )
    return [
        ({"messages": [m], "tools": TOOLS}, {"generations": [[{"message": r}]]}) for m, r in pairs
    ]


def langgraph():
    call = said("assistant", "") | {"additional_kwargs": {"tool_calls": CALL["tool_calls"]}}
    pairs = steps([SYSTEM], ASK, call, said("find", FOUND), ANSWER)
    return [([*m, said("tool", TOOLS[0])], r) for m, r in pairs]


def otel_parts():
    def part(role, kind, **fields):
        return {"role": role, "parts": [{"type": kind} | fields]}

    system, ask, answer = (
        part(m["role"], "text", content=m["content"]) for m in (SYSTEM, ASK, ANSWER)
    )
    call = part("assistant", "tool_call", id="c1", name="find", arguments=ARGUMENTS)
    found = part("tool", "tool_call_response", id="c1", response=FOUND)
    return [
        ({"messages": m, "tools": TOOLS}, [r]) for m, r in steps([system], ask, call, found, answer)
    ]


def only_what_is_new():
    first, (request, reply) = otel_parts()
    return [first, ({"messages": request["messages"][2:]}, reply)]


def ai_sdk():
    call = {"toolCallId": "c1", "toolName": "find", "input": ARGUMENTS}
    found = {"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": FOUND}}
    later = [*CHAT[:2], said("assistant", [call | {"type": "tool-call"}]), said("tool", [found])]
    return [
        ({"messages": CHAT[:2], "tools": TOOLS}, [call]),
        ({"messages": later, "tools": TOOLS}, TEXT),
    ]


def call_missing_from_history():
    first, (request, reply) = chat()
    return [first, (request | {"messages": [SYSTEM, ASK, said("tool", FOUND)]}, reply)]


SHAPES = [
    chat,
    chat_stream,
    legacy_functions,
    responses,
    stateful_responses,
    anthropic,
    anthropic_stream,
    gemini,
    google_adk,
    bedrock,
    langchain,
    langgraph,
    otel_parts,
    only_what_is_new,
    ai_sdk,
    call_missing_from_history,
]


def observations(pairs):
    head = {"traceId": "t", "type": "GENERATION", "model": "big"}
    head |= {"usageDetails": {"input": 4, "input_cache_read": 6, "output": 2, "total": 12}}
    head |= {"costDetails": {"total": 0.25}}
    return [
        head
        | {"id": f"o{n}", "startTime": f"2025-01-01T00:00:0{n}Z", "input": J(a), "output": J(b)}
        for n, (a, b) in enumerate(pairs)
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_message_in_a_langfuse_download(tmp_path, shape):
    download = {"trace": {"id": "t"}, "observations": observations(shape())[::-1]}
    found, rollouts = imported(tmp_path, json.dumps(download, indent=2), "trace.json")
    assert_is_the_chat(found, rollouts)
    assert (found.prompt_tokens, found.completion_tokens, found.cost) == (20, 4, 0.5)
    assert found.warnings == []


def langfuse_blob_export():
    names = {"traceId": "trace_id", "startTime": "start_time", "model": "provided_model_name"}
    return [{names.get(k, k): v for k, v in row.items()} for row in observations(chat())]


def langfuse_api():
    return [{"data": observations(chat()), "meta": {"page": 1}}]


def langfuse_events():
    bodies = observations(chat())
    starts = [{"type": "generation-create", "body": b | {"output": None}} for b in bodies]
    ends = [{"type": "generation-update", "body": b | {"input": None}} for b in bodies]
    return [{"batch": starts}, {"batch": ends}]


def langfuse_wrapped_calls():
    outer = observations(chat())
    inner = [o | {"id": f"in{o['id']}", "parentObservationId": o["id"]} for o in outer]
    return [*outer, inner[0], inner[1] | {"input": "user: flattened", "output": None}]


def langfuse_trace_alone():
    sides = {"input": {"messages": CHAT[:2], "tools": TOOLS}, "output": {"messages": CHAT}}
    return [{"id": "t", "timestamp": "2025-01-01", "bookmarked": False} | sides]


def request_logs():
    return [{"request": a, "response": b} for a, b in chat()]


def stateful_logs_out_of_order():
    return [{"reqPayload": J(a), "respPayload": J(b)} for a, b in stateful_responses()][::-1]


def batch_files():
    asked = [{"custom_id": n, "body": a} for n, (a, _) in enumerate(chat())]
    return asked + [{"custom_id": n, "response": {"body": b}} for n, (_, b) in enumerate(chat())]


def nemo_gym():
    asked = {"input": CHAT[:2], "tools": FLAT_TOOLS}
    return [{"responses_create_params": asked, "response": {"output": [ITEM, OUTPUT, SPOKEN]}}]


def langsmith():
    runs = [
        ({"id": f"r{n}", "trace_id": "t", "dotted_order": f"{n}Zr{n}"}, a, b)
        for n, (a, b) in enumerate(langchain())
    ]
    post = [head | {"run_type": "llm", "inputs": a} for head, a, _ in runs]
    return [{"post": post, "patch": [head | {"id": None, "outputs": b} for head, _, b in runs]}]


def litellm():
    head = {"call_type": "acompletion", "model_parameters": {"tools": TOOLS}}
    return [
        head | {"trace_id": n, "messages": a["messages"], "response": b}
        for n, (a, b) in enumerate(chat())
    ]


def dotted(value, prefix):
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, inner in items for k, v in dotted(inner, f"{prefix}.{key}").items()}


def keyed(attributes):
    return [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]


def otlp(attributes, events=lambda messages, reply: []):
    spans = [
        {"traceId": "t", "spanId": f"s{n}", "startTimeUnixNano": str(10**18 + n * 10**9)}
        | {"attributes": keyed({"gen_ai.operation.name": "chat"} | attributes(n))}
        | {"events": events(*step)}
        for n, step in enumerate(STEPS)
    ]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]} for span in spans]


def indexed(n):
    tools = dotted([FUNCTION | {"parameters": J(SCHEMA)}], "llm.request.functions")
    return tools | dotted({"prompt": STEPS[n][0], "completion": [STEPS[n][1]]}, "gen_ai")


def otel_indexed():
    return otlp(indexed)


def otel_message_attributes():
    def attributes(n):
        request, reply = otel_parts()[n]
        system, *rest = request["messages"]
        found = {"input.messages": rest, "output.messages": reply, "tool.definitions": TOOLS}
        return {
            f"gen_ai.{k}": J(v)
            for k, v in (found | {"system_instructions": system["parts"]}).items()
        }

    return otlp(attributes)


def named_events(messages, reply):
    sent = [(f"gen_ai.{m['role']}.message", m | {"id": m.get("tool_call_id")}) for m in messages]
    return [*sent, ("gen_ai.choice", {"finish_reason": "stop", "message": reply})]


def only_tools(n):
    return {"gen_ai.tool.definitions": J(TOOLS)}


def otel_span_events():
    def events(*step):
        bodies = named_events(*step)
        return [{"name": k, "attributes": keyed({"gen_ai.event.content": J(v)})} for k, v in bodies]

    return otlp(only_tools, events)


def any_value(value):
    if isinstance(value, dict):
        return {
            "kvlistValue": {"values": [{"key": k, "value": any_value(v)} for k, v in value.items()]}
        }
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    return {} if value is None else {"stringValue": value}


def otel_log_events():
    records = [
        {"traceId": "t", "spanId": f"s{n}", "eventName": name, "body": any_value(body)}
        for n, step in enumerate(STEPS)
        for name, body in named_events(*step)
    ]
    return [{"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}, *otlp(only_tools)]


def jaeger():
    tags = [[{"key": key, "value": value} for key, value in indexed(n).items()] for n in (0, 1)]
    spans = [{"traceID": "t", "spanID": f"s{n}", "tags": tags[n]} for n in (0, 1)]
    return [{"data": [{"traceID": "t", "spans": spans}]}]


def openinference(n):
    def message(raw):
        return {
            "message": raw | {"tool_calls": [{"tool_call": c} for c in raw.get("tool_calls", ())]}
        }

    sent, reply = STEPS[n]
    lists = {"input_messages": list(map(message, sent)), "output_messages": [message(reply)]}
    return lists | {"tools": [{"tool": {"json_schema": J(TOOLS[0])}}]}


def phoenix():
    return [
        {
            "context": {"trace_id": "t", "span_id": n},
            "span_kind": "LLM",
            "attributes": dotted(openinference(n), "llm"),
        }
        for n in (0, 1)
    ]


def phoenix_table():
    return [
        {"context.trace_id": "t", "context.span_id": n, "span_kind": "LLM"}
        | {f"attributes.llm.{key}": value for key, value in openinference(n).items()}
        for n in (0, 1)
    ]


def fine_tuning():
    return [{"messages": CHAT, "tools": TOOLS}]


def any_key():
    return [{"run": {"log": J(CHAT), "tools": TOOLS}}]


def growing_snapshots():
    return [{"messages": CHAT[:end], "tools": TOOLS} for end in (3, 5)]


WRITTEN_CALL = J({"name": "find", "arguments": ARGUMENTS})


def sharegpt(call=("function_call", WRITTEN_CALL)):
    turns = [("human", ASK["content"]), call, ("observation", FOUND), ("gpt", TEXT)]
    listed = [{"from": role, "value": value} for role, value in turns]
    return [{"conversations": listed, "system": "Help.", "tools": J([FUNCTION])}]


def hermes():
    return sharegpt(("gpt", f"<tool_call>\n{WRITTEN_CALL}\n</tool_call>"))


def verifiers_results():
    call = CALL | {"tool_calls": [J(CALL["tool_calls"][0])]}
    rest = [call, said("tool", FOUND), ANSWER]
    return [{"prompt": CHAT[:2], "completion": rest, "info": {"oai_tools": TOOLS}}]


def verifiers_traces():
    call = CALL | {"tool_calls": [{"id": "c1", "name": "find", "arguments": J(ARGUMENTS)}]}
    nodes = [
        {"parent": n - 1 if n else None, "message": m, "sampled": m["role"] == "assistant"}
        for n, m in enumerate([SYSTEM, ASK, call, RESULT, ANSWER])
    ]
    rewards = {"right": {"score": 1, "weight": 0.5}, "short": {"score": 0.25}}
    trace = {"task": {"key": "k"}, "nodes": nodes, "rewards": rewards, "tools": [FUNCTION]}
    return [{"id": "e", "traces": [trace]}]


def atif():
    call = {"tool_call_id": "c1", "function_name": "find", "arguments": ARGUMENTS}
    listed = [{"source": m["role"], "message": m["content"]} for m in CHAT[:2]]
    listed += [
        {"source": "agent", "tool_calls": [call], "observation": {"results": [{"content": FOUND}]}}
    ]
    listed += [{"source": "agent", "message": TEXT}]
    return [{"schema_version": "ATIF-v1.5", "agent": {"tool_definitions": TOOLS}, "steps": listed}]


def codex():
    rows = [("session_meta", {"id": "s", "base_instructions": {"text": "Help."}})]
    rows += [("response_item", item) for item in ({"type": "message"} | ASK, ITEM, OUTPUT, SPOKEN)]
    rows += [("event_msg", {"type": "agent_message", "message": TEXT})]
    return [{"type": kind, "payload": payload} for kind, payload in rows]


def message_a_line():
    return CHAT


ENVELOPES = [
    langfuse_blob_export,
    langfuse_api,
    langfuse_events,
    langfuse_wrapped_calls,
    langfuse_trace_alone,
    request_logs,
    stateful_logs_out_of_order,
    batch_files,
    nemo_gym,
    langsmith,
    litellm,
    otel_indexed,
    otel_message_attributes,
    otel_span_events,
    otel_log_events,
    jaeger,
    phoenix,
    phoenix_table,
    fine_tuning,
    any_key,
    growing_snapshots,
    sharegpt,
    hermes,
    verifiers_results,
    verifiers_traces,
    atif,
    codex,
    message_a_line,
]


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_each_envelope(tmp_path, envelope):
    has_tools = envelope not in (codex, message_a_line)
    assert_is_the_chat(*imported(tmp_path, envelope()), tools=has_tools)


def claude_code():
    def use(id_):
        return {"id": "m1"} | said("assistant", [USE["content"][0] | {"id": id_}])

    def used(id_):
        return said("user", [USED["content"][0] | {"tool_use_id": id_}])

    usage = {"input_tokens": 3, "cache_read_input_tokens": 10, "output_tokens": 7}
    tree = [
        ("clear", None, said("user", "<command-name>/clear</command-name>")),
        ("ask", "clear", ASK),
        ("text", "ask", {"id": "m1"} | said("assistant", "Looking.")),
        ("use1", "text", use("c1")),
        ("use2", "use1", use("c2") | {"usage": usage}),
        ("got1", "use1", used("c1")),
        ("got2", "use2", used("c2")),
        ("end", "got2", {"id": "m2"} | ANSWER),
        ("more", "end", said("user", "Thanks")),
        ("bye", "more", {"id": "m3"} | said("assistant", "Bye")),
        ("rewound", "end", said("user", "And A2?")),
        ("lost", "rewound", {"id": "m4"} | said("assistant", "Lost")),
    ]
    rows = [
        {"type": m["role"], "uuid": id_, "parentUuid": to, "sessionId": "s", "message": m}
        for id_, to, m in tree
    ]
    return [{"type": "summary", "leafUuid": "x"}, *rows]


def test_claude_code_merges_blocks_and_forks_at_a_rewind(tmp_path):
    found, (rollout,) = imported(tmp_path, claude_code())
    assert [turn.parent for turn in rollout.turns] == [None, 0, 1, 1]
    assert [m.content for m in rollout.turns[0].inputs] == [ASK["content"]]
    assert [m.tool_call_id for m in rollout.turns[1].inputs] == ["c1", "c2"]
    assert (found.prompt_tokens, found.completion_tokens, found.skipped) == (13, 7, 0)


def test_the_claude_agent_sdks_blocks_and_tool_spans_make_turns(tmp_path):
    junk, opening = {"content": "role"}, said("assistant", [{"type": "text", "text": ""}])
    rows = observations([(ASK, opening), (junk, USE), ({}, FOUND), (junk, ANSWER)])
    rows = [row | {"name": "claude.assistant.turn", "parentObservationId": "p"} for row in rows]
    rows[2] |= {"type": "TOOL", "name": "find"}
    parent = {"id": "p", "traceId": "t", "type": "SPAN", "name": "claude.conversation"}
    found = imported(tmp_path, [*rows, parent | {"input": {"system": "Help."}}])
    assert_is_the_chat(*found, tools=False)


def test_indexed_messages_are_in_numeric_order(tmp_path):
    prompt = [said("user", str(n)) for n in range(12)]
    attributes = dict(sorted(dotted({"prompt": prompt, "completion": [ANSWER]}, "gen_ai").items()))
    _, (rollout,) = imported(tmp_path, otlp(lambda n: attributes)[:1])
    assert [message.content for message in rollout.task.messages] == list(map(str, range(12)))


def test_a_structured_reply_stays_text(tmp_path):
    replies = [{"choices": ["a", "b"]}, {"content": "x", "title": "y"}, [{"type": "file", "n": 1}]]
    rows = [o | {"traceId": o["id"]} for o in observations([([ASK], r) for r in replies])]
    found, rollouts = imported(tmp_path, rows)
    assert [json.loads(rollout.reply) for rollout in rollouts] == replies
    assert any(w.startswith("3 requests: its reply is JSON in no known") for w in found.warnings)


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_payload_that_was_cut_is_not_taken_for_text(tmp_path, side):
    first, second = observations(chat())
    found, _ = imported(tmp_path, [first, second | {side: second[side][:-20]}])
    assert (found.assistant_turns, found.skipped) == (1, 1)
    assert "cut off" in found.warnings[0]


def test_rewards_come_from_where_each_format_keeps_them(tmp_path):
    assert imported(tmp_path, verifiers_traces())[1][0].reward == 0.75
    for name, text in {"agent/t.json": J(atif()[0]), "verifier/reward.txt": "1\n"}.items():
        (tmp_path / "trial" / name).parent.mkdir(parents=True)
        (tmp_path / "trial" / name).write_text(text)
    assert import_traces(tmp_path / "trial", out=tmp_path / "run").mean_reward == 1


def test_a_langfuse_score_with_a_name_of_its_own_must_be_chosen(tmp_path):
    def score(name, value):
        return {"id": name, "trace_id": "t", "name": name, "value": value, "data_type": "NUMERIC"}

    rows = [score("solved", 1), *langfuse_blob_export()]
    lone = imported(tmp_path, rows)[0]
    assert lone.mean_reward is None and "one score: solved" in lone.warnings[-1]
    assert imported(tmp_path, rows, score="solved")[0].mean_reward == 1
    rows[1]["toxicity"] = [0.25]
    found, (rollout,) = imported(tmp_path, rows)
    assert (rollout.reward, rollout.task.data["scores"]) == (None, {"solved": 1, "toxicity": 0.25})
    assert "--score" in found.warnings[-1]
    assert imported(tmp_path, rows, score="toxicity")[0].mean_reward == 0.25
    with pytest.raises(pg.InputError, match=r"solved, toxicity\. Did you mean solved\?"):
        imported(tmp_path, rows, score="soved")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (otlp(lambda n: {}), "content capture"),
        ([langfuse_trace_alone()[0] | {"input": "Hi", "output": "Ho"}], "Observations table"),
        ([row | {"response": None, "status": "failure"} for row in litellm()], "call failed"),
        (exchanges([ASK, said("assistant", "redacted-by-litellm")]), "redacted"),
        ([{"type": "thread.started"}], "~/.codex/sessions"),
        ([batch_files()[0], batch_files()[1] | {"custom_id": 0}], "one custom_id"),
        ([{"city": "Oslo"}], "line 1: unknown format. The row has the fields city"),
    ],
)
def test_nothing_usable_names_the_cause_and_makes_no_folder(tmp_path, rows, cause):
    with pytest.raises(pg.InputError, match=cause):
        imported(tmp_path, rows)
    assert not (tmp_path / "0/run").exists()


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


ODD = st.sampled_from(
    [None, "", "x", "\ud800", "{", -1, 10**30, 1e300, True, [], {}, [[]], [1], [{}], {"a": []}]
)
LOGS = [make() for make in (*ENVELOPES, claude_code)]
LOGS += [[{"request": a, "response": b} for a, b in shape()] for shape in SHAPES]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(LOGS), st.randoms(use_true_random=False), st.lists(ODD, min_size=1, max_size=3)
)
def test_a_damaged_row_never_costs_a_good_one(tmp_path, rows, draw, values):
    rows = json.loads(J(rows))
    for value in values:
        holder, key = draw.choice(list(places(rows)))
        holder[key] = copy.deepcopy(value)
    good = {"messages": [said("user", "Ping"), said("assistant", "Pong")]}
    _, rollouts = imported(tmp_path, "\n".join(map(J, [good, *rows])))
    assert rollouts[0].reply == "Pong"


REAL = Path(os.environ.get("PENTAGYM_TEST_DATA", ".cache/data"), "traces")
COUNTS = {  # conversations, turns and tool calls; then those that are only in history
    "tau-airline-gpt-4o.json": (200, 2454, 1164, 0, 0),
    "openai-request-response.jsonl": (1, 1, 2, 2, 2),
    "anthropic-request-response.jsonl": (2, 2, 2, 1, 1),
    "openai-responses-rollouts.jsonl": (5, 21, 16, 0, 0),
    "otel-otlp-tempo-indexed.json": (1, 2, 1, 0, 0),
    "langfuse-langgraph.json": (1, 2, 1, 0, 0),
    "langsmith-post-patch.json": (1, 1, 0, 0, 0),
    "sharegpt-glaive.json": (10, 35, 14, 0, 0),
    "atif-openhands.json": (1, 2, 2, 0, 0),
    "claude-code-session.jsonl": (1, 3, 3, 0, 0),
    "codex-rollout.jsonl": (1, 4, 3, 0, 0),
}


@pytest.mark.parametrize("name", COUNTS)
def test_public_logs(tmp_path, name):
    if not (REAL / name).exists():
        pytest.skip(f"{REAL / name} is absent: set PENTAGYM_TEST_DATA")
    found = import_traces(REAL / name, out=tmp_path)
    counts = (found.conversations, found.assistant_turns, found.tool_calls)
    turns = [(n, turn) for r in pg.read_rollouts(tmp_path) for n, turn in enumerate(r.turns)]
    history = [turn.reply for _, turn in turns if turn.from_history]
    history += [turn.inputs[0] for n, turn in turns if n == 0]
    history_calls = sum(len(message.tool_calls) for message in history)
    assert (*counts, found.history_turns, history_calls) == COUNTS[name]
    assert (found.skipped, found.masked) == (0, {})
    if name.startswith("tau"):
        assert (found.tasks, found.mean_reward) == (50, pytest.approx(84 / 200))
