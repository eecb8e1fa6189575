# Teach SmolLM2 to add with a tool, with GRPO. Give it the folder of calculator-sft as --model.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algo: grpo
total_timesteps: 19000
env:
  id: TextGen-Calculator-v0
agent:
  n_envs: 32
  group_size: 8
  batch_size: 8
  trainable_blocks: 8
  learning_rate: 1e-4
  schedule:
    decay: linear
  kl_coef: 0.0
eval:
  n_prompts: 100
  samples_per_prompt: 1
  sampling:
    top_p: 1.0
  perplexity_model: null
  kl_samples: 0
