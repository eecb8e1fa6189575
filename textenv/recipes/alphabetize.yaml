# Teach a critic to mend sorted lists, with PPO. Give it the folder of alphabetize-sft as --model.
model: google/flan-t5-small
algo: ppo
total_timesteps: 13000
env:
  id: TextGen-Alphabetize-v0
  max_new_tokens: 8
agent:
  # At 3e-4 the critic drops whole kinds of critique.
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
