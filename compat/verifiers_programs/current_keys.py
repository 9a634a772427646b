"""A task set whose one prompt is the name of the variable that holds its judge's key."""

import verifiers.v1 as vf

__all__ = ["KeysTaskset"]


class JudgedConfig(vf.TaskConfig):
    judge: vf.JudgeConfig = vf.JudgeConfig()


class KeysConfig(vf.TasksetConfig):
    task: JudgedConfig = JudgedConfig()


class KeysTaskset(vf.Taskset[vf.Task, KeysConfig]):
    def load(self):
        return [vf.Task(vf.TaskData(prompt=self.config.task.judge.api_key_var))]
