# Make distilgpt2 continue film reviews positively, with PPO.
model: distilbert/distilgpt2
algo: ppo
total_timesteps: 12000
env:
  id: TextGen-Sentiment-v0
  max_new_tokens: 20
agent:
  trainable_blocks: 2
  learning_rate: 4e-4
  schedule:
    decay: linear
  kl_coef: 0.05
  n_epochs: 1
  gae_lambda: 1.0
eval:
  samples_per_prompt: 3
  kl_samples: 1
