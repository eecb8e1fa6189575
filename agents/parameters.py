"""SB3's `set_parameters`, for a policy whose weights may be frozen."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from textenv.errors import require
from textenv.training import state
from textenv.training.files import PathLike

if TYPE_CHECKING:
    from textenv.agents.agent import Agent


def set_parameters(
    agent: "Agent", source: PathLike | Mapping[str, Any], exact_match: bool, device: str
) -> None:
    """Checks every weight before it copies any, so that a refusal leaves the agent as it was."""
    require(agent.policy.lm.shards is None, "set_parameters needs whole weights. Turn sharding off.")
    cls = type(agent)
    parameters = source if isinstance(source, Mapping) else cls.load(source, device=device).get_parameters()
    is_known = parameters.keys() == {"policy"} or not (parameters or exact_match)
    require(is_known, f"The parameters must have the one key 'policy', not {list(parameters)[:5]}.")
    given = parameters.get("policy", {})
    own = agent.policy.state_dict(keep_vars=True)
    unmatched = sorted(own.keys() ^ given.keys())
    require(not (exact_match and unmatched), f"These weights are missing or unknown: {unmatched[:5]}.")
    shared = [name for name in own if name in given]
    for name in shared:
        require(own[name].shape == given[name].shape, f"The weight {name} has another shape here.")
        require(
            own[name].requires_grad or torch.equal(own[name], given[name].to(own[name])),
            f"The weight {name} differs, but this agent keeps it frozen. Use {cls.__name__}.load.",
        )
    trained = {name: own[name] for name in shared if own[name].requires_grad}
    state.copy_into(trained, {name: given[name] for name in trained})
