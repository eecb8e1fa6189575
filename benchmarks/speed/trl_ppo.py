"""A workload in TRL 0.11.4's PPO, with generation and scoring each in one batch."""

import peers
import torch
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer, create_reference_model
from workload import MINIBATCH, Turns


def main() -> None:
    turns = Turns()
    work = turns.work
    tokenizer, score = peers.load_tokenizer(work), peers.load_scorer(work)
    # `step` gives GPT-2 no positions, so its log-probs are wrong under left padding. `generate` pads left itself.
    tokenizer.padding_side = "right"
    model = AutoModelForCausalLMWithValueHead.from_pretrained(
        work.model, summary_dropout_prob=0.0, **peers.NO_DROPOUT
    )
    peers.freeze(model.pretrained_model, work)
    config = PPOConfig(
        batch_size=work.episodes,
        mini_batch_size=MINIBATCH,
        ppo_epochs=work.epochs,
        init_kl_coef=work.kl_coef,
        adap_kl_ctrl=False,
        learning_rate=work.learning_rate,
        lam=work.gae_lambda,
        max_grad_norm=1.0,
        accelerator_kwargs={"cpu": True},
        seed=work.seed,
    )
    trainer = PPOTrainer(config, model, create_reference_model(model), tokenizer)
    for prompts in turns:
        queries = [torch.tensor(ids) for ids in tokenizer(prompts)["input_ids"]]
        responses = trainer.generate(
            queries,
            batch_size=work.episodes,
            return_prompt=False,
            do_sample=True,
            top_k=0,
            max_new_tokens=work.new_tokens,
            pad_token_id=tokenizer.eos_token_id,
        )
        rewards = score(prompts, tokenizer.batch_decode(responses, skip_special_tokens=True))
        stats = trainer.step(queries, responses, list(torch.tensor(rewards)))
        turns.end(sum(map(len, responses)), kl=float(stats["objective/kl"]))


if __name__ == "__main__":
    main()
