"""Finds what a name in a config stands for: an algorithm, a scorer, a wrapper or a tool."""

import inspect
from typing import TYPE_CHECKING, Any

from textenv.config.importing import imported
from textenv.config.values import fitted
from textenv.errors import InputError, require, unknown

if TYPE_CHECKING:
    from textenv.agents.agent import Agent

ALGORITHMS = {name.lower(): name for name in ("PPO", "A2C", "GRPO", "RLOO", "NLPO", "Quark", "Distill")}


def algorithm(name: str) -> "type[Agent]":
    from textenv import agents
    from textenv.agents.agent import Agent

    if name.lower() in ALGORITHMS:
        return getattr(agents, ALGORITHMS[name.lower()])
    if "." not in name and ":" not in name:
        raise unknown("algorithm", name, ALGORITHMS)
    found = imported(name)
    is_agent = inspect.isclass(found) and issubclass(found, Agent)
    require(is_agent, f"{name} is not a subclass of a textenv agent.")
    return found


def built(spec: Any, *first: Any) -> Any:
    """What an import path, or `{class_path, init_args}`, names. A class is built, from `first` and its args."""
    target, options = with_arguments(spec, *first)
    return target(*first, **options) if inspect.isclass(target) or options or first else target


def with_arguments(spec: Any, *first: Any) -> tuple[Any, dict[str, Any]]:
    """What a spec names, and its `init_args`, checked against its signature."""
    spec = {"class_path": spec} if isinstance(spec, str) else spec
    require(
        isinstance(spec, dict) and "class_path" in spec and spec.keys() <= {"class_path", "init_args"},
        f"Expected an import path, or class_path and init_args, but got {spec!r}.",
    )
    require(isinstance(spec["class_path"], str), f"class_path must be an import path, in {spec!r}.")
    require(
        isinstance(spec.get("init_args"), dict | None), f"init_args must hold `name: value`, in {spec!r}."
    )
    target = imported(spec["class_path"])
    options = dict(spec.get("init_args") or {})
    if not (inspect.isclass(target) or options or first):
        return target, {}
    if "scorer" in options:
        options["scorer"] = scorers(options["scorer"])
    options = {name: built(value) if _is_spec(value) else value for name, value in options.items()}
    parameters = inspect.signature(target).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in options.keys() - parameters.keys():
            raise unknown(f"option of {spec['class_path']}:", name, parameters)
    for name in options.keys() & parameters.keys():
        options[name] = fitted(options[name], parameters[name].annotation, f"{name} of {spec['class_path']}")
    try:
        inspect.signature(target).bind(*first, **options)
    except TypeError as error:
        raise InputError(f"Cannot build {spec['class_path']}: {error}. Give it under init_args.") from error
    return target, options


def scorers(spec: Any) -> Any:
    """One scorer, a list of them, or a dict of them by name."""
    if isinstance(spec, list):
        return [built(each) for each in spec]
    if isinstance(spec, dict) and "class_path" not in spec:
        return {name: built(each) for name, each in spec.items()}
    return None if spec is None else built(spec)


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "class_path" in value
