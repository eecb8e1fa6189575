"""Finds the user's own lines in a stack."""

import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

MAX_FRAMES = 8
_OURS = Path(__file__).parents[1]
_PYTHONS = Path(sysconfig.get_path("stdlib"))


def user_frames(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Those of installed packages count only if there are no others: the user's code is then in one of them."""
    own, installed = [], []
    for frame, line in frames:
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(_OURS) or frame.f_globals.get("__name__", "").startswith("textenv."):
            continue
        if {"site-packages", "dist-packages"} & set(path.parts):
            installed.append((frame, line))
        elif not path.is_relative_to(_PYTHONS):
            own.append((frame, line))
    return own or installed


def user_lines(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    """The innermost of them, as a traceback shows them."""
    return "".join(
        traceback.StackSummary.extract(iter(user_frames(frames)[-MAX_FRAMES:])).format()
    ).splitlines()
