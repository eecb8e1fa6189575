# Teach SmolLM2 to answer small sums, with GRPO.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algo: grpo
total_timesteps: 2400
env:
  id: TextGen-Math-v0
  max_new_tokens: 12
agent:
  group_size: 8
  trainable_blocks: 4
  learning_rate: 3e-4
  schedule:
    decay: linear
  kl_coef: 0.02
eval:
  samples_per_prompt: 1
  perplexity_model: null
  kl_samples: 0
