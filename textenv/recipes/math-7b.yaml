# Train a LoRA of a 7B model on math, on one GPU. Untuned, and never run on a GPU.
model: Qwen/Qwen2.5-7B-Instruct
algo: grpo
total_rollouts: 200
export: adapter
env:
  id: TextGen-Math-v0
  chat: true
  max_new_tokens: 256
  stop_strings: []
agent:
  weights: bf16
  lora:
    rank: 8
  activation_checkpointing: true
  n_envs: 64
  group_size: 8
  batch_size: 32
  micro_batch_size: 4
  learning_rate: 1e-5
  kl_coef: 0.02
eval:
  n_prompts: 200
  samples_per_prompt: 1
  perplexity_model: null
  kl_samples: 1
