# Teach a critic to guide a language model, with PPO. It needs alphabetize-sft and alphabetize-editor.
model: google/flan-t5-small
algo: ppo
total_timesteps: 16000
env:
  id: TextGen-Alphabetize-v0
  max_new_tokens: 8
  task_model: runs/editor/model
  # The editor was trained on bare requests.
  few_shot: ""
  max_revision_tokens: 20
agent:
  learning_rate: 1.2e-4
  schedule:
    decay: linear
  kl_coef: 0.01
  n_epochs: 1
  gae_lambda: 1.0
  batch_size: 32
eval:
  n_prompts: 600
  samples_per_prompt: 1
  # Greedy, so that a gain is more than a sharper distribution.
  sampling:
    top_k: 1
    top_p: 1.0
  perplexity_model: null
  kl_samples: 0
