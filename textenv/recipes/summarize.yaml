# Raise flan-t5-small's ROUGE on short news reports, with PPO.
model: google/flan-t5-small
algo: ppo
total_timesteps: 6000
env:
  id: TextGen-Summarize-v0
  max_new_tokens: 20
agent:
  trainable_blocks: 4
  learning_rate: 1e-3
  schedule:
    decay: linear
  kl_coef: 0.03
  n_epochs: 1
  gae_lambda: 1.0
eval:
  samples_per_prompt: 2
  perplexity_model: null
  kl_samples: 1
