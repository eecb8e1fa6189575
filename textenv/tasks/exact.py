"""`TextGen-Exact-v0`: so few completions that the best policy can be written down. Nothing is downloaded."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from textenv.core.stop_rules import FinishReason, Sample, StopRules
from textenv.core.transcript import Ids, Transcript
from textenv.data import PromptSource
from textenv.envs.stack import AnyEnv, tasks_of
from textenv.envs.task import Task
from textenv.errors import require
from textenv.lm.loading import TokenizerSource
from textenv.lm.log_probs import episode_log_probs
from textenv.lm.model import LanguageModel
from textenv.scorers.weighted import Scorers

__all__ = ["distance", "distribution", "make_model", "make_tokenizer", "optimum"]

WORDS = ("<eos>", "a", "b", "c")
NEXT_WORD = {"a": "b", "b": "c", "c": "a"}
MOST_COMPLETIONS = 100_000

# For each transcript, the chance of its completion given its prompt.
Distribution = dict[Transcript, float]


def make_tokenizer(words: Sequence[str] = WORDS) -> transformers.PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="<eos>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def make_model(seed: int = 0, **changes: Any) -> transformers.GPT2LMHeadModel:
    """A tiny random GPT-2 over this task's words, to start from. `changes` are to its config."""
    sizes: dict[str, Any] = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16}
    tokens: dict[str, Any] = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0}
    weights: dict[str, Any] = {"initializer_range": 0.1, "tie_word_embeddings": False}
    config = transformers.GPT2Config(**sizes | tokens | weights | changes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return transformers.GPT2LMHeadModel(config).eval()


def in_order(prompts: Sequence[str], completions: Sequence[str]) -> list[float]:
    """A third for each word that follows the one before it in the cycle a, b, c, a."""
    scores = []
    for prompt, completion in zip(prompts, completions, strict=True):
        words = prompt.split()[-1:] + completion.split()
        scores.append(sum(NEXT_WORD.get(first) == second for first, second in itertools.pairwise(words)) / 3)
    return scores


class ExactTask(Task):
    """Continue "a" or "b" along the cycle a, b, c, a. Each prompt has 40 completions."""

    def __init__(
        self,
        *,
        tokenizer: TokenizerSource | None = None,
        prompts: PromptSource | None = None,
        scorer: Scorers | None = None,
        max_new_tokens: int = 3,
        **options: Any,
    ) -> None:
        super().__init__(
            tokenizer=make_tokenizer() if tokenizer is None else tokenizer,
            prompts=["a", "b"] if prompts is None else prompts,
            scorer=in_order if scorer is None else scorer,
            max_new_tokens=max_new_tokens,
            **options,
        )


def distribution(policy: Any, env: AnyEnv | None = None) -> Distribution:
    """Exactly what a policy samples.

    :param policy: a textenv agent, an SB3 algorithm with one of our policies, or a transformers model
    :param env: any env small enough to enumerate; by default `TextGen-Exact-v0`
    """
    task = _task_of(env)
    episodes = list(_scored_episodes(task))
    policy = getattr(policy, "policy", policy)
    if hasattr(policy, "log_probs"):
        log_probs = policy.log_probs(episodes)
    else:
        log_probs = episode_log_probs(LanguageModel.for_reading(policy, task.rules.tokenizer), episodes)
    chances = [float(np.exp(each.sum(dtype=float))) for each in log_probs]
    return dict(zip(episodes, chances, strict=True))


def optimum(reference: Any, kl_coef: float, env: AnyEnv | None = None) -> Distribution:
    """The policy that maximises `score - kl_coef * KL`: reference x exp(score / kl_coef), normalised."""
    require(kl_coef > 0, f"kl_coef must be above 0, not {kl_coef}.")
    scores, chances = _scored_episodes(_task_of(env)), distribution(reference, env)
    best: Distribution = {}
    for _, group in itertools.groupby(scores, key=lambda episode: episode.prompt):
        episodes = list(group)
        pairs = [[chances[episode], scores[episode]] for episode in episodes]
        chance, score = torch.tensor(pairs, dtype=torch.float64).T
        best |= dict(zip(episodes, (chance.log() + score / kl_coef).softmax(0).tolist(), strict=True))
    return best


def distance(policy: Any, target: Distribution, env: AnyEnv | None = None) -> float:
    """KL(policy || target) in nats, averaged over the prompts. `target` is what `optimum` returned."""
    chances = distribution(policy, env)
    require(chances.keys() == target.keys(), "The target is for another env. Pass the same `env` to both.")
    ours, theirs = torch.tensor([[chances[each], target[each]] for each in chances], dtype=torch.float64).T
    return float((ours.xlogy(ours) - ours.xlogy(theirs)).sum()) / len({episode.prompt for episode in chances})


def _task_of(env: AnyEnv | None) -> Task:
    return ExactTask() if env is None else tasks_of(env)[0]


def _scored_episodes(task: Task) -> dict[Transcript, float]:
    rules = task.rules
    count = len(task.prompts) * len(rules.tokenizer) ** rules.max_new_tokens
    require(count <= MOST_COMPLETIONS, f"Over {MOST_COMPLETIONS:,} completions are too many to list.")
    continued = [task.prompt_format.is_continued(prompt) for prompt in task.prompts]
    endings = {each: _completions(rules, (), each) for each in set(continued)}
    samples = {
        Transcript.of(ids, completion): Sample(
            prompt, rules.text(completion, is_continued), completion, reason
        )
        for prompt, ids, is_continued in zip(task.prompts, task.prompt_ids, continued, strict=True)
        for completion, reason in endings[is_continued]
    }
    return dict(zip(samples, map(task.scorers.total, task.scorers(list(samples.values()))), strict=True))


def _completions(rules: StopRules, start: Ids, is_continued: bool) -> list[tuple[Ids, FinishReason]]:
    if start and (reason := rules.finish_reason(start, is_continued)):
        return [(start, reason)]
    tokens = range(len(rules.tokenizer))
    return [ending for token in tokens for ending in _completions(rules, (*start, token), is_continued)]
