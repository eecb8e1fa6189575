# Train all weights of a 7B model on math, on two nodes of 8 GPUs. Untuned, and never run on a GPU.
model: Qwen/Qwen2.5-7B-Instruct
algo: grpo
total_rollouts: 100
env:
  id: TextGen-Math-v0
  chat: true
  max_new_tokens: 256
  stop_strings: []
agent:
  sharding: full
  weights: bf16
  activation_checkpointing: true
  # Each token gathers the whole model, however many rows share it, so a rollout has many.
  n_envs: 512
  group_size: 8
  batch_size: 128
  micro_batch_size: 4
  learning_rate: 1e-6
  kl_coef: 0.02
eval:
  n_prompts: 200
  samples_per_prompt: 1
  batch_size: 200
  perplexity_model: null
  kl_samples: 1
