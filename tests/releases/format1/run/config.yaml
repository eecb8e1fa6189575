format: 1
model: ../start
prompts:
- a
- b c
- d e f g
- h i a
- c c
- e
algo: ppo
seed: 0
total_timesteps: 50
wrappers: []
env:
  id: TextGen-v0
  tokenizer: null
  scorer: tiny:id_sum
  scorer_weights: null
  max_new_tokens: 4
  max_prompt_tokens: null
  truncate_prompts: false
  split: train
  prompt_column: null
  stop_tokens: []
  stop_strings: []
agent:
  n_epochs: 2
  clip_range: 0.2
  gamma: 1.0
  gae_lambda: 0.95
  vf_coef: 0.5
  normalize_advantage: true
  critic:
    head_learning_rate: 0.02
  ent_coef: 0.0
  kl_coef: null
  kl_target: null
  learning_rate: 0.01
  schedule:
    warmup_steps: 0
    decay: none
  n_envs: 8
  n_episodes: null
  batch_size: 16
  micro_batch_size: null
  trainable_blocks: 1
  max_grad_norm: 1.0
  sampling:
    temperature: 1.0
    top_k: null
    top_p: 1.0
    min_new_tokens: 0
  device: auto
  verbose: 0
eval:
  split: test
  n_prompts: 100
  samples_per_prompt: 2
  sampling:
    temperature: 1.0
    top_k: null
    top_p: 0.9
    min_new_tokens: 0
  perplexity_model: null
  perplexity_samples: 25
  kl_samples: 2
  batch_size: 100
