"""As much of the Open Reward Standard's base class as `openenv import` needs."""


class Environment:
    def __init__(self, task_spec, secrets):
        self.task_spec = task_spec

    def setup(self):
        """There is nothing to prepare."""

    def teardown(self):
        """There is nothing to release."""

    def list_task_tools(self):
        return None
