"""Whether `pentagym import` takes linear time and bounded memory. Status 1 if it does not.

python -m bench.importing [--megabytes 20 200] [--formats requests langfuse conversations]
"""

import argparse
import json
import random
import resource
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from bench.common import run

MOST_MB = 300
MOST_SLOWDOWN = 1.5  # of the time for a megabyte, from the smallest size to the largest
AT_ONCE = 50  # conversations whose calls are interleaved, as in a server's log

WORDS = "order refund parcel card late address the a is was please thanks of to number".split()  # noqa: SIM905
SYSTEM = {"role": "system", "content": " ".join(random.Random(0).choices(WORDS, k=600))}
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"tool_{n}", "description": "Looks.", "parameters": SCHEMA},
    }
    for n in range(5)
]


def conversation(number: int) -> list[dict]:
    """Five exchanges of two model calls each."""
    draw = random.Random(number)

    def words(length: int) -> str:
        return " ".join(draw.choices(WORDS, k=length))

    messages = [SYSTEM]
    for step in range(5):
        id_, arguments = f"call_{number:012}_{step}", json.dumps({"order": f"A{number}"})
        call = {"id": id_, "function": {"name": f"tool_{step}", "arguments": arguments}}
        messages += [
            {"role": "user", "content": f"A{number}: {words(20)}"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id_, "content": json.dumps({"notes": words(120)})},
            {"role": "assistant", "content": words(50)},
        ]
    return messages


def rows(form: str, numbers: range) -> Iterator[dict]:
    talks = {number: conversation(number) for number in numbers}
    if form == "conversations":
        yield from ({"messages": messages, "tools": TOOLS} for messages in talks.values())
        return
    for at in range(2, 21, 2):
        for number, messages in talks.items():
            request = {"model": "big", "messages": messages[:at], "tools": TOOLS}
            id_ = f"{number}-{at}"
            if form == "requests":  # with nothing to say which conversation it is from
                response = {"id": id_, "choices": [{"message": messages[at]}]}
                yield {"request": request, "response": response}
            else:
                sides = {"input": json.dumps(request), "output": json.dumps(messages[at])}
                head = {"id": id_, "trace_id": f"t{number}", "type": "GENERATION"}
                yield head | {"start_time": f"2025-01-01 00:00:{at:02}"} | sides


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(form: str, megabytes: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "logs.jsonl")
        with logs.open("w") as file:
            for made in count(AT_ONCE, AT_ONCE):
                file.writelines(
                    json.dumps(r) + "\n" for r in rows(form, range(made - AT_ONCE, made))
                )
                if (size := file.tell() / 1e6) >= megabytes:
                    break
        command = [sys.executable, "-m", "pentagym", "import", logs, "--json"]
        before = cpu_seconds()
        done = run([*command, "--out", Path(folder, "run")], timeout=3600)
    result, cpu = json.loads(done.stdout), cpu_seconds() - before
    counts = [result[key] for key in ("conversations", "assistant_turns", "tool_calls", "skipped")]
    assert counts == [made, 10 * made, 5 * made, 0], result
    figures = {"seconds": done.seconds, "cpu_seconds": cpu, "peak_mb": done.peak_mb}
    figures["mb_a_cpu_second"] = size / cpu
    head = {"format": form, "megabytes": round(size), "conversations": made}
    return head | {name: round(value, 1) for name, value in figures.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    forms = ["requests", "langfuse", "conversations"]
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--formats", nargs="+", choices=forms, default=forms)
    arguments, met = parser.parse_args(), True
    for form in arguments.formats:
        results = []
        for megabytes in sorted(arguments.megabytes):
            results.append(measure(form, megabytes))
            print(json.dumps(results[-1]), flush=True)
        met &= results[0]["mb_a_cpu_second"] / results[-1]["mb_a_cpu_second"] <= MOST_SLOWDOWN
        met &= all(result["peak_mb"] <= MOST_MB for result in results)
    return int(not met)


if __name__ == "__main__":
    raise SystemExit(main())
