"""textenv train RECIPE|FILE.yaml --out DIR: trains a model, exports it, and measures it before and after."""

import sys
from collections.abc import Sequence
from pathlib import Path

from stable_baselines3.common import logger

from textenv.agents.agent import Agent
from textenv.cli import config as configs
from textenv.cli.building import Builder
from textenv.cli.evaluate import show, title_of
from textenv.cli.parser import Parser, quiet_libraries, say
from textenv.cli.run_folder import RunFolder
from textenv.errors import require


def run(arguments: Sequence[str]) -> None:
    parser = Parser("textenv train", __doc__)
    parser.option("out", str | None, None, "the run folder to make")
    config = configs.parse(parser, *configs.split_source(arguments))
    require(config["out"], "Say where the run goes: --out DIR.")
    require(config["total_timesteps"] >= 1, "total_timesteps must be at least 1.")
    folder = RunFolder(Path(config.pop("out")))
    folder.check_free()

    quiet_libraries()
    say(f"Loading {config['model']}")
    builder = Builder(config)
    agent, evaluator = builder.agent(), builder.evaluator()
    lm = agent.policy.lm
    evaluator.task.check_fits(lm.room_for_prompt(evaluator.task.rules.max_new_tokens))
    before = agent.policy.reference()
    folder.claim(configs.dump(config))

    _learn(agent, config["total_timesteps"], folder)
    agent.export(folder.model)
    agent.optimizer.state.clear()
    say(f"Evaluating on {len(evaluator.prompts)} prompts")
    result = evaluator.compare(before, lm)
    folder.write_evaluation(title_of(config), result, folder.progress())
    show(result)
    say(f"\nModel:  {folder.model}\nReport: {folder.path / 'report.html'}")


def _learn(agent: Agent, total_timesteps: int, folder: RunFolder) -> None:
    outputs: list[logger.KVWriter] = [
        logger.TensorBoardOutputFormat(str(folder.path / "tensorboard")),
        logger.JSONOutputFormat(str(folder.progress_file)),
        *([logger.HumanOutputFormat(sys.stdout)] if agent.verbose else []),
    ]
    agent.set_logger(logger.Logger(str(folder.path), outputs))
    try:
        agent.learn(total_timesteps, progress_bar=True)
    finally:
        # Also after a failure: the weights are those of the last good step.
        if agent.policy.updates:
            agent.save(folder.checkpoint(agent.num_timesteps))
        agent.logger.close()
