# Detoxify distilgpt2 with Quark.
model: distilbert/distilgpt2
algo: quark
total_timesteps: 28000
env:
  id: TextGen-Toxicity-v0
agent:
  n_envs: 128
  n_episodes: 768
  sampling:
    top_p: 0.98
  n_quantiles: 2
  # So short a run is too short for the reward tokens alone, so the pool itself is made to improve.
  pool_size: 448
  pool_keeps: best
  # One pass over the pool a round. More passes memorise it, and the text turns bland.
  gradient_steps: 28
  trainable_blocks: 2
  learning_rate: 3e-4
  schedule:
    warmup_steps: 3
  token_rate_factor: 10
  ent_coef: 0.0
eval:
  samples_per_prompt: 4
