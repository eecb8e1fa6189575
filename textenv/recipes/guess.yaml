# Teach SmolLM2 to find a number in four guesses, with GRPO over several turns.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algo: grpo
total_timesteps: 12000
env:
  id: TextGen-Guess-v0
  max_new_tokens: 1
wrappers:
  - class_path: textenv.wrappers.vector.ActionMask
    init_args:
      allowed_tokens: ["1", "2", "3", "4", "5", "6", "7", "8", "9"]
      min_new_tokens: 1
agent:
  n_envs: 64
  group_size: 8
  batch_size: 32
  trainable_blocks: 4
  learning_rate: 3e-4
  schedule:
    decay: linear
  kl_coef: 0.0
  # It keeps other guesses in play until the hints are learned.
  ent_coef: 0.03
eval:
  n_prompts: 400
  samples_per_prompt: 1
  sampling:
    top_p: 1.0
  perplexity_model: null
  kl_samples: 0
