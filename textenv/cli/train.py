"""textenv train RECIPE|FILE.yaml --out DIR: trains a model, exports it, and measures it before and after."""

from collections.abc import Sequence
from contextlib import suppress

from stable_baselines3.common.callbacks import BaseCallback

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.agents.callbacks import Checkpoints, Validation
from textenv.cli import config as configs
from textenv.cli.building import AGENT_MACHINE_OPTIONS, Builder
from textenv.cli.evaluate import show, title_of
from textenv.cli.parser import quiet_libraries, say
from textenv.cli.resuming import opened_run, training_parser
from textenv.cli.run_folder import RunFolder
from textenv.cli.signals import StopRequests
from textenv.errors import require
from textenv.training import checkpoint, state

# A resumed run may change these, and whatever lies under them.
CHANGEABLE = (
    "total_timesteps",
    "export",
    "checkpoints",
    "wandb",
    "eval",
    "validation.stop_at",
    "validation.patience",
    "validation.export_best",
    *(f"agent.{name}" for name in AGENT_MACHINE_OPTIONS),
)


def run(arguments: Sequence[str]) -> None:
    distributed.start()
    with distributed.failing_together():
        parser = training_parser("train", __doc__)
        source, arguments = configs.split_source(arguments)
        config = configs.parse(parser, source, arguments)
        require(config["total_timesteps"] >= 1, "total_timesteps must be at least 1.")
        with opened_run(parser, source, config, CHANGEABLE) as folder:
            _train(config, folder)


def _train(config: configs.Config, folder: RunFolder) -> None:
    quiet_libraries()
    checkpoints = Checkpoints(folder.checkpoints, **config["checkpoints"])
    newest = checkpoints.newest()
    say(f"Loading {newest or config['model']}")
    builder = Builder(config)
    agent = builder.agent(newest)
    evaluator = builder.evaluator()
    callbacks = builder.callbacks(folder.best)
    require(config["export"] == "merged" or agent.exports_adapter, agent.NO_ADAPTER)
    evaluator.task.check_fits(agent.policy.lm.room_for_prompt(evaluator.task.rules.max_new_tokens))
    before = agent.policy.reference()
    folder.write(folder.config, configs.dump(config))
    folder.rewind(agent.num_timesteps)

    stopped = any(isinstance(each, Validation) and each.has_stopped(agent) for each in callbacks)
    if agent.num_timesteps < config["total_timesteps"] and not stopped:
        _learn(agent, config["total_timesteps"], folder, callbacks, checkpoints)
    folder.remove_results()
    if config["validation"]["export_best"]:
        _take_best(agent, folder)
    agent.export(folder.model, adapter=config["export"] == "adapter")
    agent.optimizer.state.clear()
    before, after = before.unsharded(), agent.policy.lm.unsharded()
    if distributed.rank() == 0:
        say(f"Evaluating on {len(evaluator.prompts)} prompts")
        with distributed.single_process():
            result = evaluator.compare(before, after)
        folder.write_evaluation(title_of(config), result, folder.progress())
        show(result)
        say(f"\nModel:  {folder.model}\nReport: {folder.path / 'report.html'}")


def _learn(
    agent: Agent,
    total_timesteps: int,
    folder: RunFolder,
    callbacks: list[BaseCallback],
    checkpoints: Checkpoints,
) -> None:
    agent.set_logger(folder.logger(bool(agent.verbose)))
    remaining = total_timesteps - agent.num_timesteps
    with StopRequests() as requests:
        callbacks = [*callbacks, checkpoints, requests]
        try:
            agent.learn(remaining, callbacks, reset_num_timesteps=False, progress_bar=True)
        except Exception:
            path = checkpoints.path(agent.num_timesteps)
            # The weights are those of the last good step. The other processes, if any, are past helping.
            if agent.policy.updates and distributed.size() == 1 and not path.exists():
                with suppress(OSError):  # The first error is the one to show.
                    agent.save(path)
            raise
        finally:
            agent.logger.close()
        if not distributed.broadcast(checkpoints.path(agent.num_timesteps).exists()):
            checkpoints.save()
    requests.exit_if_asked(f"Saved at {agent.num_timesteps} tokens. Add --resume to go on.")


def _take_best(agent: Agent, folder: RunFolder) -> None:
    if not distributed.broadcast(folder.best.exists()):
        say("warning: the run ended before its first validation, so the last weights are exported.")
        return
    with checkpoint.read(folder.best) as (values, tensors, _):
        say(f"Exporting the best weights, from {values['training']['num_timesteps']} tokens")
        state.copy_into(state.trained_weights(agent.policy), state.from_under("weights", tensors))
