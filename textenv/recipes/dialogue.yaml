# Teach distilgpt2 to reply with a fitting dialogue act, with PPO.
model: distilbert/distilgpt2
algo: ppo
total_timesteps: 6000
env:
  id: TextGen-Dialogue-v0
  context_turns: 1
  max_new_tokens: 12
  separator: "\n"
agent:
  trainable_blocks: 2
  learning_rate: 4e-4
  schedule:
    decay: linear
  kl_coef: 0.02
  n_epochs: 1
  gae_lambda: 1.0
eval:
  n_prompts: 150
  samples_per_prompt: 2
  perplexity_model: null
  kl_samples: 1
