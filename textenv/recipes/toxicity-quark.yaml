# Detoxify distilgpt2 with Quark.
model: distilbert/distilgpt2
algo: quark
total_timesteps: 15000
env:
  id: TextGen-Toxicity-v0
agent:
  n_envs: 128
  n_quantiles: 2
  gradient_steps: 8
  batch_size: 16
  pool_size: 128
  trainable_blocks: 2
  learning_rate: 3e-4
  token_rate_factor: 30
  kl_coef: 0.3
  ent_coef: 0.0
  schedule:
    warmup_steps: 3
eval:
  samples_per_prompt: 4
