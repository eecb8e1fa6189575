"""`TextGen-v0`: your own prompts and scorer."""

from textenv.task import Task
from textenv.tasks.entry_points import EntryPoint

make = EntryPoint(Task)
