"""LangSmith's runs, as its API, its exports and its SDKs' uploads have them."""

from collections.abc import Iterator

from pentagym.traces.records import Call, Found, Json, Place
from pentagym.traces.shapes.replies import read_usage
from pentagym.traces.shapes.requests import read_response_format, read_tools_of
from pentagym.traces.shapes.spans import TASK_IDS, Span, assemble_or_defer
from pentagym.traces.shapes.values import dig, first, number, obj, objects, seconds, text

NAME = "LangSmith"


def matches(row: Json, place: Place) -> bool:
    return "run_type" in row or "dotted_order" in row


def read(row: Json, place: Place) -> Iterator[Found]:
    yield from assemble_or_defer(span := _span(row, place))
    for child in objects(row.get("child_runs")):
        yield from read({"trace_id": span.trace, "parent_run_id": span.id} | child, place)


def _span(row: Json, place: Place) -> Span:
    metadata = obj(dig(row, "extra", "metadata"))
    stats = obj(row.get("feedback_stats")).items()
    means = ((name, number(dig(figures, "avg"))) for name, figures in stats)
    # The JavaScript SDK's patches name their run only at the end of its path.
    id_ = text(row.get("id")) or text(row.get("dotted_order")).rpartition("Z")[2]
    span = Span(
        f"{place.where} (run {id_[:40]})",
        trace=text(first(row, "trace_id", "parent_run_id")) or id_,
        id=id_,
        parent=text(row.get("parent_run_id")),
        kind={"llm": "call", "tool": "tool"}.get(text(row.get("run_type")), ""),
        name=text(row.get("name")),
        time=seconds(row.get("start_time")),
        ended=seconds(row.get("end_time")),
        # The run's own `session_id` is its project.
        session=text(first(metadata, "thread_id", "session_id", "conversation_id")),
        task_id=text(first(metadata, *TASK_IDS) or row.get("reference_example_id")),
        scores=[(name, mean) for name, mean in means if mean is not None],
    )
    outputs = obj(row.get("outputs"))
    if span.kind == "tool":
        span.read_result(outputs.get("output", outputs or None), place.notes)
    elif span.kind == "call" or "run_type" not in row:  # a patch does not say what it ends
        reply = outputs.get("output") if outputs.keys() == {"output"} else outputs
        parameters = obj(dig(row, "extra", "invocation_params"))
        span.tools = read_tools_of(parameters)
        model = text(metadata.get("ls_model_name")) or None
        span.call = Call("", model, read_usage(row), number(row.get("total_cost")))
        span.call.response_format = read_response_format(parameters)
        span.read_call([row.get("inputs")], [reply], place.notes)
        span.note_failure(row.get("error"))
    return span
