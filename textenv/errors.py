"""The errors that a user can mend. The command line prints them without a traceback."""

import difflib
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """A setting, file, prompt or model that cannot be used as given."""


class ScorerError(InputError):
    """A scorer failed, or returned something other than one finite number for each completion."""


class EnvironmentFailure(InputError):
    """A text environment raised, hung, or returned what its contract does not allow."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_count(**settings: float | None) -> None:
    """Each must be None, or at least 1."""
    for name, value in settings.items():
        require(value is None or value >= 1, f"{name} must be at least 1, not {value}.")


def require_positive(**settings: float | None) -> None:
    """Each must be None, or above 0."""
    for name, value in settings.items():
        require(value is None or value > 0, f"{name} must be above 0, not {value}.")


def require_choice(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise unknown(kind, str(name), known)


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = sorted(known)
    leaf = name.rpartition(".")[2]
    nearest = [option for option in names if option.rpartition(".")[2] == leaf]
    nearest = nearest or difflib.get_close_matches(name, names, n=1)
    if not nearest:
        leaves = {option.rpartition(".")[2]: option for option in names}
        nearest = [leaves[match] for match in difflib.get_close_matches(leaf, leaves, n=1)]
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


class TrainingWarning(UserWarning):
    """A run that goes on, but is unlikely to learn what was meant."""


class EngineError(OSError):
    """An inference engine has failed, or samples something other than the policy."""


class PeerError(RuntimeError):
    """Another process of the same run has failed."""


class Interrupted(BaseException):
    """A signal ended a command, which has saved its work. The arguments are a message and the signal's number."""


class CheckFailed(RuntimeError):
    """`textenv check` found a fault."""
