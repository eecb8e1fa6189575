# Teach distilgpt2 to write more positive reviews than its own earlier snapshots.
model: distilbert/distilgpt2
algo: grpo
total_timesteps: 8000
env:
  id: TextGen-Reviews-v0
  judge: google/flan-t5-small
  tournament: none
wrappers:
  - class_path: textenv.agents.SelfPlay
    init_args:
      snapshot_every: 6
agent:
  group_size: 4
  trainable_blocks: 2
  learning_rate: 4e-4
  schedule:
    decay: linear
  kl_coef: 0.15
eval:
  n_prompts: 96
  samples_per_prompt: 2
  perplexity_samples: 1
  kl_samples: 1
