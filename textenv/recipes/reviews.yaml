# Teach distilgpt2 to write positive reviews, from Elo tournaments that flan-t5-small judges.
model: distilbert/distilgpt2
algo: grpo
total_timesteps: 8000
env:
  id: TextGen-Reviews-v0
  judge: google/flan-t5-small
  scorer_weights:
    degeneracy: 4
agent:
  group_size: 4
  trainable_blocks: 2
  learning_rate: 4e-4
  schedule:
    decay: linear
  # Ratings keep a spread of 1 however good the texts get, so only this stops "I love it! I love it!".
  kl_coef: 0.2
eval:
  n_prompts: 96
  samples_per_prompt: 2
  perplexity_samples: 1
  kl_samples: 1
