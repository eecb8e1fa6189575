"""The standard workload in TRL 0.11.4's PPO, with generation and scoring each in one batch."""

import torch
import workload
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer, create_reference_model


def main() -> None:
    torch.set_num_threads(workload.THREADS)
    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLMWithValueHead.from_pretrained(
        workload.MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, summary_dropout_prob=0.0
    )
    reward_tokenizer = AutoTokenizer.from_pretrained(workload.REWARD_MODEL)
    reward_model = AutoModelForSequenceClassification.from_pretrained(workload.REWARD_MODEL).eval()
    config = PPOConfig(
        batch_size=workload.EPISODES,
        mini_batch_size=workload.MINIBATCH,
        ppo_epochs=workload.EPOCHS,
        init_kl_coef=workload.KL_COEF,
        adap_kl_ctrl=False,
        learning_rate=workload.LEARNING_RATE,
        max_grad_norm=1.0,
        accelerator_kwargs={"cpu": True},
        seed=0,
    )
    trainer = PPOTrainer(config, model, create_reference_model(model), tokenizer)

    def iteration(prompts: list[str]) -> int:
        queries = [torch.tensor(ids) for ids in tokenizer(prompts)["input_ids"]]
        responses = trainer.generate(
            queries,
            batch_size=workload.EPISODES,
            return_prompt=False,
            do_sample=True,
            top_k=0,
            max_new_tokens=workload.NEW_TOKENS,
            pad_token_id=tokenizer.eos_token_id,
        )
        completions = tokenizer.batch_decode(responses, skip_special_tokens=True)
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        with torch.no_grad():
            logits = reward_model(**reward_tokenizer(texts, padding=True, return_tensors="pt")).logits
        trainer.step(queries, responses, list(logits.softmax(1)[:, reward_model.config.label2id["POSITIVE"]]))
        return sum(len(response) for response in responses)

    workload.serve(iteration)


if __name__ == "__main__":
    main()
