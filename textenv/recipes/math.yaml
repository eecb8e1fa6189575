# Teach SmolLM2 to answer small sums, with GRPO.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algo: grpo
total_timesteps: 7000
env:
  id: TextGen-Math-v0
  max_new_tokens: 12
  stop_strings: ["\n"]
agent:
  n_envs: 64
  group_size: 8
  trainable_blocks: 4
  learning_rate: 1e-4
  schedule:
    decay: linear
  kl_coef: 0.02
eval:
  n_prompts: 200
  samples_per_prompt: 1
  # A bare number has no fluency to judge.
  perplexity_model: null
  kl_samples: 0
