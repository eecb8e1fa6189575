"""A Gymnasium env with discrete actions, played by name."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from textenv.data.images import read_image
from textenv.data.messages import Content
from textenv.errors import InputError, require

# A run of ANSI colour codes, and the text after it.
_COLOURED = re.compile(r"((?:\x1b\[[\d;]*m)+)([^\x1b]*)")
_COLOURS = ["gray", "red", "green", "yellow", "blue", "magenta", "cyan", "white"]
_MARKS = {"1": "bold"} | {str(first + at): name for first in (30, 40) for at, name in enumerate(_COLOURS)}


def from_gymnasium(
    env: str | Callable[..., gym.Env],
    actions: Sequence[str],
    *,
    instructions: str = "",
    describe: Callable[[Any], str] | None = None,
    invalid_reward: float = -1.0,
    **kwargs: Any,
) -> Callable[[], "GymnasiumEnvironment"]:
    """Turns a Gymnasium env with `Discrete` actions into an `environment`.

    :param env: An id, or a function that makes the env with `render_mode="ansi"` or `"rgb_array"`.
    :param actions: A name for each action, in order. The last one that a turn names is played.
    :param instructions: What the model is told before the first state.
    :param describe: Turns an observation into text, in place of the env's own text, or beside its frame.
    :param invalid_reward: The reward of a turn that names no action. The env is not stepped.
    :param kwargs: Passed to `gym.make`, or to the function. With `render_mode="rgb_array"`, the model is shown
        each frame.
    """
    require(not isinstance(actions, str), f"actions must be a list of names, not the text {actions!r}.")
    names = [str(name).strip() for name in actions]
    require(
        all(names) and len({name.lower() for name in names}) == len(names),
        f"Each action needs a name of its own, whatever its case. These are {names}.",
    )
    if isinstance(env, str):
        make = functools.partial(_make, env, describe is None, kwargs)
    else:
        require(callable(env), "Every row needs its own env, so pass an id or a function that makes one.")
        make = functools.partial(env, **kwargs)
    with make() as probe:
        name, space = type(probe.unwrapped).__name__, probe.action_space
        if not isinstance(space, gym.spaces.Discrete):
            raise InputError(f"from_gymnasium needs Discrete actions, and those of {name} are {space}.")
        require(space.n == len(names), f"{name} has {space.n} actions, but {len(names)} were named: {names}.")
        require(
            describe or probe.render_mode in ("ansi", "rgb_array"),
            f"{name} does not render as text. Make it with render_mode='ansi' or 'rgb_array', or pass describe=.",
        )
    return functools.partial(GymnasiumEnvironment, make, names, instructions, describe, invalid_reward)


@dataclass(eq=False, repr=False)
class GymnasiumEnvironment:
    make: Callable[[], gym.Env]
    names: list[str]
    instructions: str
    describe: Callable[[Any], str] | None
    invalid_reward: float

    def __post_init__(self) -> None:
        self.env = self.make()
        self.request = f"Reply with one of: {', '.join(self.names)}."
        # Longest first, so that "pick up" is not read as "up".
        ordered = sorted(enumerate(self.names), key=lambda pair: -len(pair[1]))
        choices = "|".join(f"(?P<action{index}>{re.escape(name)})" for index, name in ordered)
        self.pattern = re.compile(rf"(?<!\w)(?:{choices})(?!\w)", re.IGNORECASE)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Content, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._shown(observation, self.instructions, self.request), info

    def step(self, text: str) -> tuple[Content, float, bool, bool, dict]:
        named = [str(match.lastgroup) for match in self.pattern.finditer(text)]
        if not named:
            return f"That is not an action. {self.request}", self.invalid_reward, False, False, {}
        action = getattr(self.env.action_space, "start", 0) + int(named[-1].removeprefix("action"))
        observation, reward, terminated, truncated, info = self.env.step(int(action))
        return self._shown(observation), float(reward), bool(terminated), bool(truncated), info

    def close(self) -> None:
        self.env.close()

    def _shown(self, observation: object, before: str = "", after: str = "") -> Content:
        has_frame = self.env.render_mode == "rgb_array"
        text: object = self.describe(observation) if self.describe else "" if has_frame else self.env.render()
        if not isinstance(text, str):
            raise InputError(f"render() or describe must return text, not {type(text).__name__}.")
        text = "\n\n".join(filter(None, [before, spell_colours(text).strip("\n"), after]))
        if not has_frame:
            return text
        frame = {"type": "image", "image": read_image(self.env.render(), "The env's frame")}
        return [frame, {"type": "text", "text": text}] if text else [frame]


def spell_colours(text: str) -> str:
    """Writes a red `S` as `[red:S]`. Dropping the colour would hide where FrozenLake's player stands."""

    def spell(match: re.Match[str]) -> str:
        # A 0 ends the colours before it.
        codes = re.findall(r"\d+", re.split(r"\[0*m", match[1])[-1])
        marks = " ".join(_MARKS.get(code, code) for code in codes)
        return f"[{marks}:{match[2]}]" if marks and match[2] else match[2]

    return _COLOURED.sub(spell, text)


def _make(env_id: str, needs_rendering: bool, kwargs: dict[str, Any]) -> gym.Env:
    try:
        env = gym.make(env_id, **kwargs)
    except gym.error.Error as error:
        raise InputError(f"Gymnasium cannot make {env_id!r}: {error}") from error
    # Only a made env says which modes it has, and asking for one that it lacks warns or fails.
    if needs_rendering and env.render_mode is None and "ansi" in env.metadata.get("render_modes", ()):
        env.close()
        return _make(env_id, False, kwargs | {"render_mode": "ansi"})
    return env
