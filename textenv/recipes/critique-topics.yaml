# Critique answers about a passage, with RL4F's PPO settings. Give it your data, critic and task model.
model: google/flan-t5-small
algo: ppo
# The paper's critic is a warm-started T5-large, and it runs for about 1,000,000 timesteps.
total_timesteps: 2000
env:
  id: TextGen-Critique-v0
  domain: topics
  task_model: google/flan-t5-small
  max_new_tokens: 150
agent:
  learning_rate: 1e-6
  n_epochs: 3
  kl_coef: 0.01
  kl_target: 2.0
  ent_coef: 0.001
  n_envs: 10
  sampling:
    temperature: 0.7
    min_new_tokens: 20
eval:
  samples_per_prompt: 2
  sampling:
    temperature: 0.7
    top_p: 1.0
    min_new_tokens: 20
  perplexity_model: null
  kl_samples: 0
