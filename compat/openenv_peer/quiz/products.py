"""What `openenv import` wraps. The wrapper sends the whole task, answer and all, at each reset."""

from types import SimpleNamespace as Record

from ors import Environment

SUBMIT = {"type": "object", "properties": {"value": {"type": "integer"}}, "required": ["value"]}


class Products(Environment):
    @classmethod
    def list_splits(cls):
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split):
        firsts = range(11, 17) if split == "train" else range(31, 34)
        return [{"question": f"Multiply {a} by 7.", "hidden_answer": a * 7} for a in firsts]

    @classmethod
    def num_tasks(cls, split):
        return len(cls.list_tasks(split))

    @classmethod
    def get_task(cls, split, index):
        return cls.list_tasks(split)[index]

    @classmethod
    def list_tools(cls):
        return Record(tools=[Record(name="submit", description="Answer.", input_schema=SUBMIT)])

    def get_prompt(self):
        return [{"type": "text", "text": self.task_spec["question"]}]

    def _call_tool(self, name, arguments):
        reward = float(arguments["value"] == self.task_spec["hidden_answer"])
        blocks = [{"type": "text", "text": "Received."}]
        return Record(ok=True, output=Record(blocks=blocks, reward=reward, finished=True))
