"""Says where in the user's own code a scorer failed, and on which completion."""

import traceback
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from textenv.core.stop_rules import Sample
from textenv.core.user_code import user_frames, user_lines
from textenv.errors import ScorerError

MAX_CHARACTERS = 500


def failure(
    name: str, error: Exception, samples: Sequence[Sample], arguments: Mapping[str, Sequence[Any]]
) -> ScorerError:
    """The error for a scorer that raised `error` when it was called with `arguments`."""
    while isinstance(error, ExceptionGroup):  # A TaskGroup's own error only counts those of its tasks.
        error = error.exceptions[0]
    frames = user_frames(traceback.walk_tb(error.__traceback__))
    lines = [f"The scorer {name!r} failed: {type(error).__name__}: {error}".removesuffix(": ")]
    lines += user_lines(frames)
    if samples:
        lines.append(_completion([frame for frame, _ in frames], samples, arguments))
    return ScorerError("\n".join(lines))


def _completion(
    frames: Sequence[FrameType], samples: Sequence[Sample], arguments: Mapping[str, Sequence[Any]]
) -> str:
    """A scorer gets the whole batch, so only its variables can tell which completion it had reached."""
    by_id = {id(sample.completion): sample for sample in samples}
    for name in ("completions", "completion_ids"):
        by_id |= dict(zip(map(id, arguments.get(name, ())), samples, strict=False))
    for frame in reversed(frames):
        for variable, value in frame.f_locals.items():
            if id(value) in by_id:
                return f"Its variable {variable!r} held the completion {_shown(by_id[id(value)])}."
    which = "The completion" if len(samples) == 1 else f"The first of its {len(samples)} completions"
    return f"{which} was {_shown(samples[0])}."


def _shown(sample: Sample) -> str:
    more = "..." if len(sample.completion) > MAX_CHARACTERS else ""
    return f"{sample.completion[:MAX_CHARACTERS]!r}{more} of the prompt at {sample.prompt.origin}"
