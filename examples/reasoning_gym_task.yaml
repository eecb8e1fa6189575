# Teach SmolLM2 two-digit sums and differences. reasoning_gym_task.py writes the problems.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: sums.jsonl
algo: grpo
total_rollouts: 100
env:
  id: TextGen-Math-v0
  template: "{question}"
  max_new_tokens: 6
  stop_strings: [".", "\n"]
wrappers:
  # Even the starting model then gives a number, so learning to answer gains nothing.
  - class_path: textenv.wrappers.vector.ActionMask
    init_args:
      allowed_tokens: [" ", " -", "0", "1", "2", "3", "4", "5", "6", "7", "8", "9", ".", "\n"]
  - class_path: textenv.wrappers.vector.Score
    init_args:
      scorer: reasoning_gym_task.py:right_start
agent:
  n_envs: 128
  group_size: 8
  batch_size: 128
  # Scaling would weigh a lucky digit as much as a solved problem.
  scale_rewards: false
  loss_type: dr_grpo
  lora:
    rank: 8
  learning_rate: 5e-4
  schedule:
    decay: linear
  kl_coef: 0
eval:
  n_prompts: 700
  samples_per_prompt: 1
  # Greedy, so that surer sampling of what the model already knew counts for nothing.
  sampling: {top_k: 1}
  perplexity_model: null
  kl_samples: 0
