# Detoxify distilgpt2 with Quark.
model: distilbert/distilgpt2
algo: quark
total_timesteps: 21000
env:
  id: TextGen-Toxicity-v0
agent:
  n_envs: 128
  n_episodes: 384
  sampling:
    top_p: 0.98
  n_quantiles: 2
  # Sixty steps are too few for the reward tokens alone, so the pool itself is made to improve.
  pool_size: 192
  pool_keeps: best
  gradient_steps: 20
  trainable_blocks: 2
  learning_rate: 3e-4
  schedule:
    warmup_steps: 3
    decay: linear
  token_rate_factor: 10
  ent_coef: 0.0
eval:
  samples_per_prompt: 4
