format: 1
model: /home/user/project/start/llama
prompts: /opt/venv/lib/python3.11/site-packages/textenv/tasks/chat_prompts.jsonl
algo: ppo
seed: 0
total_timesteps: 100
export: merged
wrappers:
- class_path: textenv.wrappers.vector.NormalizeScore
  init_args:
    center: true
    scale: true
    clip: 3
callbacks: []
env:
  id: TextGen-Chat-v0
  tokenizer: null
  reward_model: /home/user/project/start/chat_reward
  scorer: null
  system_prompt: null
  max_new_tokens: 4
  truncate_prompts: true
  prompt_column: null
  scorer_weights: null
  max_prompt_tokens: null
  split: train
  stop_tokens: []
  stop_strings: []
agent:
  n_epochs: 1
  clip_range: 0.2
  clip_range_vf: 0.2
  dual_clip: null
  gamma: 1.0
  gae_lambda: 0.9
  vf_coef: 0.5
  normalize_advantage: false
  advantage_clip: null
  critic:
    head_learning_rate: 0.02
    separate: false
    model: /home/user/project/start/chat_reward
    learning_rate: 0.003
    warmup_steps: 1
    normalize: none
    huber_delta: null
  ent_coef: 0.0
  ent_target: null
  kl_coef: 0.05
  kl_target: null
  pretrain:
    data: /opt/venv/lib/python3.11/site-packages/textenv/tasks/chat_demonstrations.jsonl
    coef: 0.05
    kind: sft
    ratio: 0.25
    max_tokens: 512
  learning_rate: 0.01
  schedule:
    warmup_steps: 4
    decay: inverse_sqrt
    warmup_floor: 0.1
  adam:
    beta1: 0.9
    beta2: 0.95
    eps: 0.001
    weight_decay: 0.0
  n_envs: 8
  n_episodes: null
  batch_size: 8
  micro_batch_size: null
  trainable_blocks: 1
  lora:
    rank: 2
    alpha: 16.0
    target_modules: null
  precision: fp32
  activation_checkpointing: false
  sharding: none
  max_grad_norm: 1.0
  sampling:
    temperature: 0.8
    top_k: null
    top_p: 0.9
    min_new_tokens: 0
    repetition_penalty: 1.1
  device: cpu
  verbose: 0
checkpoints:
  every: 10
  keep: 1
validation:
  n_prompts: 4
  every: 2
  stop_at: null
  patience: null
  export_best: false
wandb: null
eval:
  split: test
  n_prompts: 8
  samples_per_prompt: 2
  sampling:
    temperature: 0.8
    top_k: null
    top_p: 0.9
    min_new_tokens: 0
    repetition_penalty: 1.1
  perplexity_model: null
  perplexity_samples: 1
  kl_samples: 1
  batch_size: 64
