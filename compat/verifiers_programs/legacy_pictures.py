"""A tool shows the image in a task's `info`. The prompt asks for a <think> block."""

import base64
import io
from typing import Any

import verifiers as vf
from datasets import Dataset, Features, Image, Value
from PIL.Image import new


def look(picture: Any) -> list:
    """Show the picture."""
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}]


class Pictures(vf.StatefulToolEnv):
    def update_tool_args(self, tool_name, tool_args, messages, state, **kwargs):
        return {"picture": state["info"]["picture"]}


def right(completion, info):
    red = info["picture"].getpixel((0, 0))[0]
    return float(completion[-1].content == f"<think>\nSeen.\n</think>\n\n{red}")


def load_environment():
    rows = [
        {"question": "Use <think>. How red is it?", "info": {"picture": new("RGB", (4, 4), red)}}
        for red in (10, 20)
    ]
    features = Features({"question": Value("string"), "info": {"picture": Image()}})
    env = Pictures(dataset=Dataset.from_list(rows, features), rubric=vf.Rubric(funcs=[right]))
    env.add_tool(look, args_to_skip=["picture"])
    return env
