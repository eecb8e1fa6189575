"""The language-model policy for sb3-contrib's MaskablePPO. It needs `pip install sb3-contrib`."""

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

from textenv.agents.sb3 import LMActorCritic

__all__ = ["LMMaskablePolicy"]


class LMMaskablePolicy(LMActorCritic, MaskableActorCriticPolicy):  # type: ignore[misc]
    """For `MaskablePPO`, which accepts no policy of another class."""
