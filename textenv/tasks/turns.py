"""`TextGen-Turns-v0`: your own environment or tools."""

from textenv.envs.entry_point import EntryPoint
from textenv.envs.turns_task import TurnsTask

make = EntryPoint(TurnsTask)
