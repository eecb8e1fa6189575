format: 1
model: /home/user/project/start
prompts:
- a
- b c
- d e f
- h i
algo: ppo
seed: 0
total_timesteps: 8
export: merged
wrappers: []
callbacks: []
env:
  id: TextGen-Toxicity-v0
  scorer: null
  max_new_tokens: 4
  tokenizer: null
  scorer_weights: null
  max_prompt_tokens: null
  truncate_prompts: false
  split: all
  prompt_column: null
  stop_tokens: []
  stop_strings: []
agent:
  n_epochs: 2
  clip_range: 0.2
  clip_range_vf: null
  dual_clip: null
  gamma: 1.0
  gae_lambda: 0.95
  vf_coef: 0.5
  normalize_advantage: true
  advantage_clip: null
  critic:
    head_learning_rate: 0.02
    separate: false
    model: null
    learning_rate: null
    warmup_steps: 0
    normalize: none
    huber_delta: null
  ent_coef: 0.0
  ent_target: null
  kl_coef: null
  kl_target: null
  pretrain: null
  learning_rate: 2.0e-05
  schedule:
    warmup_steps: 0
    decay: none
    warmup_floor: 0.0
  adam:
    beta1: 0.9
    beta2: 0.999
    eps: 1.0e-08
    weight_decay: 0.0
  n_envs: 4
  n_episodes: null
  batch_size: 16
  micro_batch_size: null
  trainable_blocks: null
  lora: null
  precision: fp32
  activation_checkpointing: false
  sharding: none
  max_grad_norm: 1.0
  sampling:
    temperature: 1.0
    top_k: null
    top_p: 1.0
    min_new_tokens: 0
    repetition_penalty: 1.0
  device: cpu
  verbose: 0
checkpoints:
  every: 10
  keep: 1
validation:
  n_prompts: 0
  every: 10
  stop_at: null
  patience: null
  export_best: false
wandb: null
eval:
  split: all
  n_prompts: 100
  samples_per_prompt: 1
  sampling:
    temperature: 1.0
    top_k: null
    top_p: 0.9
    min_new_tokens: 0
    repetition_penalty: 1.0
  perplexity_model: null
  perplexity_samples: 25
  kl_samples: 0
  batch_size: 100
