# Teach distilgpt2 to write positive reviews, from Elo tournaments that flan-t5-small judges.
model: distilbert/distilgpt2
algo: grpo
total_timesteps: 11000
env:
  id: TextGen-Reviews-v0
  judge: google/flan-t5-small
agent:
  group_size: 4
  trainable_blocks: 2
  learning_rate: 4e-4
  schedule:
    decay: linear
  kl_coef: 0.05
eval:
  n_prompts: 96
  samples_per_prompt: 2
  perplexity_samples: 1
  kl_samples: 1
