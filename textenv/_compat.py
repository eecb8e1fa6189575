"""Keeps the import paths and file paths of earlier releases working, in programs, configs and pickles."""

import importlib
import importlib.util
import pkgutil
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# Each path is under `textenv`. A package takes its modules with it.
MOVED_MODULES = {
    "agents.actor": "sampling.local",
    "agents.checkpoint": "training.checkpoint",
    "agents.collecting": "rollouts.source",
    "agents.demonstrations": "training.demonstrations",
    "agents.envs": "rollouts.envs",
    "agents.generation": "rollouts.generation",
    "agents.health": "rollouts.health",
    "agents.logs": "rollouts.metrics",
    "agents.optimizing": "training.learner",
    "agents.playing": "rollouts.runner",
    "agents.rollout": "rollouts.rollout",
    "agents.schedule": "training.schedule",
    "agents.state": "training.state",
    "env": "envs.single",
    "episodes": "envs.batch",
    "importing": "config.importing",
    "lm.buffers": "lm.cpu.buffers",
    "lm.lean_layers": "lm.cpu.lean_layers",
    "lm.matmul": "lm.cpu.matmul",
    "lm.sampling": "sampling.distribution",
    "lm.sparse_attention": "lm.cpu.sparse_attention",
    "lm.tokens": "core.transcript",
    "lm.trunk": "lm.frozen_blocks",
    "options": "config.options",
    "parallel": "distributed",
    "rules": "core.stop_rules",
    "scorers.http": "sampling.http",
    "splits": "data.splits",
    "task": "envs.task",
    "tasks.dialogue_data": "tasks.dialogue.data",
    "tasks.dialogue_intent": "tasks.dialogue.intent",
    "tasks.entry_points": "envs.entry_point",
    "tasks.math_answers": "tasks.math.answers",
    "tasks.math_problems": "tasks.math.problems",
    "tasks.product_names": "tasks.reviews.product_names",
    "tasks.sentiment_prompts": "tasks.sentiment.prompts",
    "tasks.summarize_reports": "tasks.summarize.reports",
    "token_mask": "core.token_mask",
    "vector_env": "envs.vector",
    "wrappers.endings": "wrappers.final_reward",
    "wrappers.layers": "envs.stack",
    "tasks.critiques": "tasks.critique",
}
# Names that were renamed or went elsewhere than their module, and where each is now.
MOVED_NAMES = {
    "Adam": "training:Adam",
    "Term": "training:LossTerm",
    "Ending": "wrappers:FinalStep",
    "EndingWrapper": "wrappers:FinalRewardWrapper",
    "Rules": "core.stop_rules:StopRules",
    "Settlement": "wrappers:FinalReward",
    "Tokens": "core:Transcript.of",
    "VectorEndingWrapper": "wrappers.vector:FinalRewardWrapper",
}
_OLD_DATA_FILE = re.compile(r"textenv/(?:recipes/\.\./)?tasks/(?:critiques/|data/)?(\w+\.(?:jsonl|yaml))$")


class MovedModules:
    """An import finder. An old path gives a view of the new module, whose classes are the very same."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not (name.startswith("textenv.") and _new_path(name)):
            return None
        return importlib.util.spec_from_loader(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(_new_path(module.__name__))

        def look_up(name: str) -> Any:
            if name not in MOVED_NAMES:
                return getattr(new, name)
            return pkgutil.resolve_name(f"textenv.{MOVED_NAMES[name]}")

        vars(module)["__getattr__"] = look_up


def install() -> None:
    # First, so that files left by an older install are never found instead.
    sys.meta_path.insert(0, MovedModules())


def moved_file(name: str) -> str:
    """Stored configs name the package's data files by absolute path, as they lay in that release and install."""
    found = _OLD_DATA_FILE.search(name.replace("\\", "/"))
    if not found or Path(name).exists():
        return name
    packaged = Path(__file__).parent / "tasks" / "data" / found[1]
    return str(packaged.resolve()) if packaged.exists() else name


def _new_path(name: str) -> str:
    for old, new in MOVED_MODULES.items():
        if f"{name}.".startswith(f"textenv.{old}."):
            return f"textenv.{new}" + name.removeprefix(f"textenv.{old}")
    return ""
