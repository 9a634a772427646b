"""Images in logs: each format's own shape is read, and what cannot be read is not trained on."""

import json
import tracemalloc
from random import Random

import PIL.Image
import pytest
from made_media import PDF, SOUND, picture, random_conversation
from random_conversations import read_back
from stored_runs import call

import pentagym as pg
from pentagym.core.dialects.chat import write_message
from pentagym.runs.logs import targets
from pentagym.traces.shapes import messages

A, B = picture(1), picture(2, "JPEG")
URL, DATA, PNG = A.to_url(), A.base64(), "image/png"
TEXT, ANSWER = {"type": "text", "text": "Look"}, {"role": "assistant", "content": "Red."}
OPENAI = {"type": "image_url", "image_url": {"url": URL}}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": PNG, "data": DATA}}
RESPONSES = {"type": "input_image", "image_url": URL}
GEMINI = {"inlineData": {"mimeType": PNG, "data": DATA}}
OPENHANDS = {"type": "image", "image_urls": [URL]}
OPENCODE = {"type": "file", "mime": PNG, "url": URL, "source": {"path": "/a.png"}}
PARTS = {
    "openai": OPENAI,
    "anthropic": ANTHROPIC,
    "responses": RESPONSES,
    "computer use": {"type": "computer_screenshot", "image_url": URL},
    "gemini": GEMINI,
    "bedrock": {"image": {"format": "png", "source": {"bytes": DATA}}},
    "langchain": {"type": "image", "base64": DATA, "mime_type": PNG},
    "otel": {"type": "blob", "modality": "image", "mime_type": PNG, "content": DATA},
    "ai sdk": {"type": "file", "mediaType": PNG, "data": DATA},
    "ai sdk result": {"type": "media", "mediaType": PNG, "data": DATA},
    "pydantic": {"identifier": "x", "data": DATA, "media_type": PNG, "kind": "binary"},
    "mcp": {"type": "image", "data": DATA, "mimeType": PNG},
}


def asked(*parts):
    return {"role": "user", "content": [TEXT, *parts]}


def imported(folder, *rows, **options):
    result, (said,) = read_back(folder, rows, **options)
    (rollout,) = pg.read_rollouts(result.out)
    return result, [message.parts for message in said], targets.objections(rollout)


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_each_shape_is_read_in_a_prompt_and_in_a_result(tmp_path, part):
    calling = {"role": "assistant", "tool_calls": [call("look") | {"id": "c"}]}
    sent = [asked(part), calling, {"role": "tool", "tool_call_id": "c", "content": [part]}]
    row = {"request": {"model": "m", "messages": sent}, "response": ANSWER}
    result, parts, reasons = imported(tmp_path, row)
    assert parts == [("Look", A), (), (A,), ("Red.",)]
    assert (reasons, result.dropped) == ([None, None], [])
    assert [path.stem for path in (tmp_path / "run/media").glob("*/*")] == [A.sha256]


def span(attributes):
    listed = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    spans = [{"traceId": "t", "spanId": "s", "name": "chat", "attributes": listed}]
    return [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]


def langfuse(part):
    about = {"id": "o", "traceId": "t", "type": "GENERATION"}
    return about | {"input": [asked(part)], "output": ANSWER}


CONTENTS = "llm.input_messages.0.message.contents"
USE = {"type": "tool_use", "id": "c", "name": "Read", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [TEXT, ANTHROPIC]}
SAID = {"type": "text", "text": "Red."}
LOGS = {
    "Langfuse": [langfuse(OPENAI)],
    "LangSmith": [
        {"id": "r", "run_type": "llm", "inputs": {"messages": [[asked(OPENAI)]]}, "outputs": ANSWER}
    ],
    "OpenLLMetry": span(
        {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": json.dumps([TEXT, OPENAI])}
        | {"gen_ai.completion.0.role": "assistant", "gen_ai.completion.0.content": "Red."}
    ),
    "OpenInference": span(
        {
            "llm.input_messages.0.message.role": "user",
            f"{CONTENTS}.0.message_content.type": "text",
            f"{CONTENTS}.0.message_content.text": "Look",
            f"{CONTENTS}.1.message_content.type": "image",
            f"{CONTENTS}.1.message_content.image.image.url": URL,
            "llm.output_messages.0.message.role": "assistant",
            "llm.output_messages.0.message.content": "Red.",
        }
    ),
    "Claude Code": [
        {"type": role, "uuid": f"u{n}", "parentUuid": f"u{n - 1}", "message": {"content": content}}
        for n, (role, content) in enumerate(
            [("user", "Hi"), ("assistant", [USE]), ("user", [RESULT]), ("assistant", [SAID])]
        )
    ],
    "Codex": [
        {"type": "event_msg", "payload": asked({"type": "local_image", "path": "/a.png"})},
        {"type": "response_item", "payload": asked(RESPONSES)},
        {"type": "response_item", "payload": ANSWER},
    ],
    "OpenHands": [
        {"kind": "MessageEvent", "id": n, "llm_message": message}
        for n, message in enumerate([asked(OPENHANDS), ANSWER])
    ],
    "OpenHands' browser": [
        {"kind": "MessageEvent", "id": 0, "llm_message": asked()},
        {"kind": "ActionEvent", "id": 1, "tool_call": {"name": "browse", "arguments": "{}"}},
        {"kind": "ObservationEvent", "id": 2, "action_id": 1}
        | {"observation": {"content": [TEXT], "screenshot_data": DATA}},
        {"kind": "MessageEvent", "id": 3, "llm_message": ANSWER},
    ],
    "OpenHands 0": [
        {"source": "user", "action": "message", "args": {"content": "Look", "image_urls": [URL]}},
        {"source": "agent", "action": "message", "args": {"content": "Red."}},
    ],
    "Inspect": [
        {"id": 1, "epoch": 1, "input": "", "target": "", "attachments": {"k": URL}}
        | {"messages": [asked({"type": "image", "image": "attachment://k"}), ANSWER]}
    ],
    "OpenCode": [
        {"info": {"id": "a", "role": "user"}, "parts": [TEXT, OPENCODE]},
        {"info": {"id": "b", "role": "assistant"}, "parts": [SAID]},
    ],
    "Gemini CLI": [
        {"sessionId": "s", "projectHash": "p"},
        {"id": "a", "type": "user", "content": [{"text": "Look"}, GEMINI]},
        {"id": "b", "type": "gemini", "content": "Red."},
    ],
    "Ollama": [{"messages": [{"role": "user", "content": "Look", "images": [DATA]}, ANSWER]}],
    "LLaVA": [{"messages": [{"role": "user", "content": "Look<image>"}, ANSWER], "image": "a.png"}],
    "TRL": [{"messages": [asked({"type": "image"}), ANSWER], "images": [{"bytes": DATA}]}],
}


@pytest.mark.parametrize("rows", LOGS.values(), ids=LOGS)
def test_each_format_keeps_its_images(tmp_path, rows):
    (tmp_path / "a.png").write_bytes(A.data)
    result, parts, reasons = imported(tmp_path, *rows)
    assert parts[-2:] == [("Look", A), ("Red.",)]
    assert not any(reasons)
    assert not [dropped for dropped in result.dropped if dropped.reason == "not understood"]


def atif(path):
    image = {"type": "image", "source": {"media_type": PNG, "path": path}}
    steps = [{"source": "user", "message": [TEXT, image]}, {"source": "agent", "message": "Red."}]
    return {"schema_version": "ATIF-v1.6", "steps": steps}


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    "row",
    [
        langfuse(at("@@@langfuseMedia:type=image/png|id=x|source=base64_data_uri@@@")),
        langfuse(at("http://127.0.0.1:9/a.png")),
        langfuse(at("inside.png")),
        langfuse(at(URL[:-40])),
        langfuse({"type": "input_image", "file_id": "file-1"}),
        atif("../outside.png"),
        atif("link.png"),
        {"prompt": "Look", "completion": "Red.", "image": "../outside.png"},
    ],
)
def test_a_reply_whose_image_is_lost_is_not_trained_on(tmp_path, row):
    (logs := tmp_path / "logs").mkdir()
    for path in (tmp_path / "outside.png", logs / "inside.png"):
        path.write_bytes(A.data)
    (logs / "link.png").symlink_to(tmp_path / "outside.png")
    result, _, reasons = imported(logs, row)
    assert (reasons, result.excluded) == ([targets.NEEDS_MEDIA], {targets.NEEDS_MEDIA: 1})
    assert not (logs / "run/media").exists()


def test_a_containers_image_is_no_picture(tmp_path):
    row = {"messages": [asked(), ANSWER], "image": "python:3.12"}
    assert imported(tmp_path, row)[1:] == ([("Look",), ("Red.",)], [None])


def test_pdfs_and_audio_are_kept_and_masked_but_not_trained_on(tmp_path):
    pdf = pg.Pdf(PDF.data, name="ann@mail.org")
    said = pg.Message.of("user", "I am ann@mail.org.", pdf, "and", SOUND)
    result, (read,) = read_back(tmp_path, [[write_message(said), ANSWER]], mask_contacts=True)
    assert read[0].parts == ("I am person1@example.com.", PDF, "and", SOUND)
    assert read[0].media[0].item.name == "person1@example.com"
    assert result.excluded == {targets.NOT_AN_IMAGE: 1}


def test_media_can_be_dropped(tmp_path):
    _, parts, reasons = imported(tmp_path, langfuse(OPENAI), drop_media=True)
    assert (parts[0], reasons) == ((f"Look\n\n{targets.MEDIA}",), [targets.NEEDS_MEDIA])


def test_the_audit_sees_an_image_that_a_reader_overlooks(tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "_MEDIA_WORDS", [])
    result, _, reasons = imported(tmp_path, langfuse(OPENAI))
    assert ([dropped.kind for dropped in result.dropped], reasons) == (
        ["image"],
        [targets.INCOMPLETE],
    )


@pytest.mark.parametrize("format", ["atif", "logs"])
def test_random_conversations_come_back_whole(tmp_path, format):
    made = [random_conversation(Random(seed), [A, B, SOUND]) for seed in range(12)]
    made = [[pg.Message("system", f"No. {n}"), *each] for n, each in enumerate(made)]
    result, read = read_back(tmp_path, [[*map(write_message, each), ANSWER] for each in made])
    if format == "atif":
        pg.export(result.out, format="atif", out=tmp_path / "atif")
        again = pg.import_traces(tmp_path / "atif", out=tmp_path / "again")
        read = [rollout.messages for rollout in pg.read_rollouts(again.out)]
    assert {tuple(m.parts for m in each[:-1]) for each in read} == {
        tuple(m.parts for m in each) for each in made
    }


def test_a_long_conversations_images_are_not_held_in_memory(tmp_path):
    with (tmp_path / "log.jsonl").open("w") as file:
        for n in range(40):
            shot = pg.Image(PIL.Image.frombytes("L", (500, 500), Random(n).randbytes(250_000)))
            for item in (asked(at(shot.to_url())), ANSWER):
                print(json.dumps({"type": "response_item", "payload": item}), file=file)
    imported(tmp_path / "warm", langfuse(OPENAI))
    tracemalloc.start()
    result = pg.import_traces(tmp_path / "log.jsonl", out=tmp_path / "run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.assistant_turns, len(list(tmp_path.glob("run/media/*/*")))) == (40, 40)
    assert peak < 8_000_000  # the images alone have 10 MB


def test_a_row_may_hold_a_whole_sessions_screenshots(tmp_path):
    large = pg.Image(A.data + bytes(13_000_000))
    row = {"request": {"model": "m", "messages": [asked(at(large.to_url()))]}, "response": ANSWER}
    assert imported(tmp_path, row)[1] == [("Look", large), ("Red.",)]


def test_a_computer_call_keeps_its_batch_of_actions(tmp_path):
    actions = [{"type": "click", "x": 1, "y": 2}, {"type": "screenshot"}]
    sent = [
        asked(),
        {"type": "computer_call", "call_id": "c", "actions": actions},
        {"type": "computer_call_output", "call_id": "c", "output": PARTS["computer use"]},
    ]
    row = {"request": {"model": "m", "input": sent}, "response": ANSWER}
    _, (said,) = read_back(tmp_path, [row])
    assert json.loads(said[1].tool_calls[0].arguments) == {"actions": actions}
    assert said[2].parts == (A,)
