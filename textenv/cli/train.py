"""textenv train RECIPE|FILE.yaml --out DIR: trains a model, exports it, and measures it before and after."""

import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from textenv import distributed
from textenv.agents.agent import Agent
from textenv.agents.callbacks import Checkpoints, Validation
from textenv.cli import config as configs
from textenv.cli.building import AGENT_MACHINE_OPTIONS, Builder
from textenv.cli.evaluate import show
from textenv.cli.options import parser_of
from textenv.cli.parser import quiet_libraries
from textenv.cli.report import evaluation_files, headline
from textenv.cli.resuming import Run, check_prompts, opened_run
from textenv.cli.run_folder import RunFolder
from textenv.cli.signals import StopRequests
from textenv.cli.terminal import say
from textenv.data.inline import written_in_yaml
from textenv.errors import InputError, require
from textenv.evaluation.callback import Report
from textenv.lm.export import dtype_of
from textenv.rollouts.progress_bar import ProgressBar
from textenv.training import checkpoint, state
from textenv.training.budget import BUDGETS, Budget

# A resumed run may change these, and whatever lies under them.
CHANGEABLE = (
    *BUDGETS,
    "export",
    "export_dtype",
    "checkpoints",
    "wandb",
    "report",
    "eval",
    "validation.stop_at",
    "validation.patience",
    "validation.export_best",
    *(f"agent.{name}" for name in AGENT_MACHINE_OPTIONS),
)


def run(arguments: Sequence[str]) -> None:
    distributed.start()
    with distributed.failing_together():
        parser = parser_of("train")
        source, arguments = configs.split_source(arguments)
        config = configs.parse(parser, source, arguments)
        _budget(config)  # A bad one is refused before the folder is made.
        with opened_run(parser, source, config, CHANGEABLE) as opened:
            quiet_libraries()
            say(f"Loading {opened.checkpoint or config['model']}")
            with Builder(config) as builder:
                _train(builder, opened)


def _train(builder: Builder, opened: Run) -> None:
    config = builder.config
    folder = opened.folder
    checkpoints = Checkpoints(folder.checkpoints, **config["checkpoints"])
    report = Report(folder.path, settings=config, **config["report"])
    with nullcontext() if opened.checkpoint else written_in_yaml():  # A run goes on as it began.
        agent = builder.agent(opened.checkpoint)
    check_prompts(opened, builder.training_prompts, agent.notes)
    agent.notes["run"] = opened.record
    evaluator = builder.evaluator()
    callbacks = builder.callbacks(folder.best)
    require(config["export"] == "merged" or agent.exports_adapter, agent.NO_ADAPTER)
    as_adapter, dtype = config["export"] == "adapter", config["export_dtype"]
    dtype_of(dtype, agent.policy.lm.base_dtype, as_adapter)
    evaluator.task.check_fits(agent.policy.lm.room_for_prompt(evaluator.task.rules.max_new_tokens))
    before = agent.policy.reference()
    _check_best(agent, folder, config["validation"]["export_best"])
    stopped = any(isinstance(each, Validation) and each.has_stopped(agent) for each in callbacks)
    budget = _budget(config)
    trains = agent.spent(budget.name) < budget.amount and not stopped
    if trains:
        _name_old_state(folder, agent.num_timesteps)
    folder.write(folder.config, configs.dump(config, folder.path))
    folder.rewind(agent.num_timesteps)
    if trains:
        _learn(agent, budget, folder, callbacks, report, checkpoints)

    tokens = _take_best(agent, folder) if config["validation"]["export_best"] else agent.num_timesteps
    measured = {"tokens": tokens, "trained_tokens": agent.num_timesteps, "run": opened.record}
    with folder.replacing_model(lambda path: agent.export(path, as_adapter, dtype)) as files:
        agent.optimizer.state.clear()
        if distributed.rank() == 0:
            say(f"Evaluating on {len(evaluator.prompts)} prompts")
            with distributed.single_process():
                result = evaluator.compare(before, agent.policy.lm) | {"state": measured}
        if agent.policy.lm.shards:
            distributed.barrier()  # Here the others lend their shards to the first.
        if distributed.rank() > 0:
            return
        result["warnings"] += opened.record["changes"]
        files |= evaluation_files(config, result, folder.progress(), folder.path)
    show(result)
    say(f"\n{headline(folder.path)}\nModel:  {folder.model}\nReport: {folder.path / 'report.html'}")


def _budget(config: configs.Config) -> Budget:
    return Budget.of(**{name: config[name] for name in BUDGETS})


def _learn(
    agent: Agent,
    budget: Budget,
    folder: RunFolder,
    callbacks: list[BaseCallback],
    report: Report,
    checkpoints: Checkpoints,
) -> None:
    agent.set_logger(folder.logger(bool(agent.verbose)))
    remaining: dict[str, Any] = {budget.name: budget.amount - agent.spent(budget.name)}
    bars = [ProgressBar()] if distributed.rank() == 0 else []
    with StopRequests() as requests:
        callbacks = [*callbacks, report, checkpoints, requests, *bars]
        try:
            agent.learn(callback=callbacks, reset_num_timesteps=False, **remaining)
        except Exception:
            path = checkpoints.path(agent.num_timesteps)
            # The weights are those of the last good step. The other processes, if any, are past helping.
            if agent.policy.updates and distributed.size() == 1 and not path.exists():
                with suppress(OSError):  # The first error is the one to show.
                    agent.save(path, base=checkpoints.base)
                    report.refresh()
            raise
        finally:
            agent.logger.close()
        if not distributed.broadcast(checkpoints.path(agent.num_timesteps).exists()):
            checkpoints.save()
    requests.exit_if_asked(f"Saved at {agent.num_timesteps} tokens. Add --resume to go on.")


def _name_old_state(folder: RunFolder, tokens: int) -> None:
    """An earlier release's eval.json does not say which weights it measured, and they are about to change."""
    if distributed.rank() == 0 and folder.evaluation_file.exists() and not folder.exported_state():
        with suppress(InputError):  # A damaged one describes nothing.
            result = folder.evaluation() | {"state": {"tokens": tokens, "trained_tokens": tokens}}
            folder.write(folder.evaluation_file, json.dumps(result, indent=1))


def _check_best(agent: Agent, folder: RunFolder, is_needed: bool) -> None:
    if distributed.rank() > 0 or not agent.notes.get("validation"):
        return
    if not folder.best.exists() or checkpoint.is_damaged(folder.best):
        problem = f"{folder.best} is damaged or missing, so the best weights so far cannot be exported."
        require(not is_needed, f"{problem} Put back a copy of it, or add --validation.export_best false.")
        say(f"warning: {problem}")


def _take_best(agent: Agent, folder: RunFolder) -> int:
    """Returns the number of tokens that the weights were trained on."""
    if not distributed.broadcast(folder.best.exists()):
        say("warning: the run ended before its first validation, so the last weights are exported.")
        return agent.num_timesteps
    with checkpoint.read(folder.best) as (values, tensors, _):
        say(f"Exporting the best weights, from {values['training']['num_timesteps']} tokens")
        state.copy_into(state.trained_weights(agent.policy), state.from_under("weights", tensors))
    return values["training"]["num_timesteps"]
