"""The standard workload in TRL 1.12.0, the last release with a PPO. Its critic is always a second network."""

import tempfile
from types import SimpleNamespace
from typing import Any

import peers
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerBase
from trl.experimental.ppo import PPOConfig, PPOTrainer
from workload import MINIBATCH, Turns, Workload


class TextReward(torch.nn.Module):
    """The trainer wants a reward model that reads the policy's tokens. This one turns them back into text."""

    base_model_prefix = "read"

    def __init__(self, work: Workload, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.tokenizer, self.scorer, self.score = tokenizer, peers.load_scorer(work), torch.nn.Identity()
        self.new_tokens, self.generated = work.new_tokens, 0

    def read(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> Any:
        self.generated = int(attention_mask[:, -self.new_tokens :].sum())
        texts = self.tokenizer.batch_decode(
            [ids[real] for ids, real in zip(input_ids, attention_mask, strict=True)]
        )
        scores = torch.tensor(self.scorer([""] * len(texts), texts))
        return SimpleNamespace(hidden_states=[scores[:, None, None].expand(*input_ids.shape, 1)])


def main(folder: str) -> None:
    turns = Turns()
    work = turns.work
    tokenizer = peers.load_tokenizer(work)
    policy, reference = (AutoModelForCausalLM.from_pretrained(work.model) for _ in range(2))
    critic = AutoModelForSequenceClassification.from_pretrained(work.model, num_labels=1)
    config = PPOConfig(
        **peers.trainer_settings(work, folder),
        per_device_train_batch_size=MINIBATCH,
        gradient_accumulation_steps=work.episodes // MINIBATCH,
        num_mini_batches=work.episodes // MINIBATCH,
        num_ppo_epochs=work.epochs,
        total_episodes=work.episodes * len(work.batches),
        response_length=work.new_tokens,
        kl_coef=work.kl_coef,
        stop_token="eos",
        num_sample_generations=0,
    )
    reward = TextReward(work, tokenizer)
    prompts = Dataset.from_dict({"input_ids": tokenizer(work.batches[0])["input_ids"]})
    pause = peers.TakingTurns(turns, lambda _: {"tokens": reward.generated})
    trainer = PPOTrainer(
        config, tokenizer, policy, reference, reward, prompts, critic, eval_dataset=prompts, callbacks=[pause]
    )
    # Its own loader shuffles, and each side must get the same prompts in each iteration.
    trainer.dataloader = [tokenizer(batch, padding=True, return_tensors="pt") for batch in work.batches]
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
