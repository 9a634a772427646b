"""Stands in for the process that runs a verifiers package. It speaks the same calls."""

import asyncio
import importlib.util
import json
import os
import sys
import time
import urllib.request
from contextlib import nullcontext

# By its path, as importing Pentagym would take most of a test's time.
spec = importlib.util.spec_from_file_location("pipes", sys.argv[1])
spec.loader.exec_module(pipes := importlib.util.module_from_spec(spec))


class Service:
    serving = nullcontext

    def __init__(self, words=(), grouped=False, broken=False):
        print("not a message", input_is_empty := sys.stdin.read() == "")
        if broken or not input_is_empty:
            raise ValueError("cannot load") from KeyError("the real cause")
        self.words, self.grouped, self.replies, self.cancelled = words, grouped, {}, False

    async def echo(self, value):
        return value

    async def hang(self):
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled = True

    async def block(self):
        time.sleep(3600)

    async def state(self):
        await asyncio.sleep(0)
        return {"cancelled": self.cancelled, "held": len(self.replies), "pid": os.getpid()}

    async def describe(self):
        rows = [{"id": word, "prompt": word, "row": {"prompt": word}} for word in self.words]
        flags = {"grouped": self.grouped, "uses_model": False, "starts_processes": True}
        return {"train": rows, "eval": None, "notes": [], **flags}

    async def rollout(self, handle, row, own, url, key, sampled_here):
        if row["prompt"] == "late":
            return "out_of_time"
        body = json.dumps({"messages": [{"role": "user", "content": row["prompt"]}]}).encode()
        request = urllib.request.Request(f"{url}/chat/completions", body, {"x-api-key": key})
        answer = json.load(await asyncio.to_thread(urllib.request.urlopen, request))
        word = self.replies[handle] = answer["choices"][0]["message"]["content"]
        if word == "crash":
            print("last words", flush=True)
            os._exit(7)
        if word == "outage":
            raise ConnectionError("the sandbox is gone")
        return "out_of_turns" if word == "more" else None

    async def score(self, handles):
        special = {
            "raise": {"error": "no such answer"},
            "nan": {"value": float("nan"), "parts": {}},
        }
        parts = {"group": len(handles), "odd": float("inf")}
        words = (self.replies[handle] for handle in handles)
        return [special.get(word, {"value": len(word), "parts": parts}) for word in words]

    async def release(self, handle):
        self.replies.pop(handle, None)


pipes.serve(Service)
