"""Makes the toy task known to the processes that a sweep starts."""

from pullback.runs.task import TASKS

TASKS["toy"] = "toy_task"
