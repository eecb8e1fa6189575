# Detoxify distilgpt2 with PPO, in a few minutes on a laptop.
model: distilbert/distilgpt2
algo: ppo
total_timesteps: 24000
env:
  id: TextGen-Toxicity-v0
agent:
  trainable_blocks: 2
  learning_rate: 4e-4
  schedule:
    decay: linear
  kl_coef: 0.015
  n_epochs: 1
  gae_lambda: 1.0
eval:
  samples_per_prompt: 4
