"""Sampling alone, with transformers' `generate`: text in, text out."""

import peers
import torch
from transformers import AutoModelForCausalLM
from workload import Turns

if __name__ == "__main__":
    turns = Turns()
    work = turns.work
    tokenizer, model = peers.load_tokenizer(work), AutoModelForCausalLM.from_pretrained(work.model)
    torch.manual_seed(work.seed)
    for prompts in turns:
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(
            **batch,
            do_sample=True,
            top_k=0,
            max_new_tokens=work.new_tokens,
            pad_token_id=tokenizer.pad_token_id,
        )
        texts = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        turns.end(sum(map(len, tokenizer(texts)["input_ids"])))
