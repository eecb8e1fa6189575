# RLHF, step 3: PPO-max with LoRA. Give it --model and --reward_model from steps 1 and 2.
globals:
  reward_model: null
  demonstrations: ../tasks/data/chat_demonstrations.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
algo: ppo
total_timesteps: 4700
env:
  id: TextGen-Chat-v0
  reward_model: "{{ reward_model }}"
  max_new_tokens: 32
wrappers:
  - class_path: textenv.wrappers.vector.NormalizeScore
    init_args: {center: true, scale: true, clip: 3}
agent:
  lora: {rank: 8}
  trainable_blocks: 10
  learning_rate: 3e-3
  schedule: {warmup_steps: 4, warmup_floor: 0.1, decay: inverse_sqrt}
  adam: {beta2: 0.95, eps: 1e-6}
  n_epochs: 1
  batch_size: 8
  kl_coef: 0.05
  gae_lambda: 0.9
  clip_range_vf: 0.2
  normalize_advantage: false
  critic:
    model: "{{ reward_model }}"
    learning_rate: 3e-3
    warmup_steps: 8
  pretrain:
    data: "{{ demonstrations }}"
    coef: 0.05
    ratio: 0.25
  sampling: {temperature: 0.8, top_p: 0.9, repetition_penalty: 1.1}
validation:
  n_prompts: 32
  every: 3
  export_best: true
eval:
  samples_per_prompt: 2
  perplexity_samples: 1
  kl_samples: 1
  batch_size: 64
  sampling: {temperature: 0.8, top_p: 0.9, repetition_penalty: 1.1}
