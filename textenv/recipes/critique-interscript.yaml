# Critique the steps towards a goal, with RL4F's PPO settings. Give it your data, critic and task model.
model: google/flan-t5-small
algo: ppo
# The paper's critic is a warm-started T5-large, and it runs for about 250,000 timesteps.
total_timesteps: 2000
env:
  id: TextGen-Critique-v0
  domain: interscript
  task_model: google/flan-t5-small
  max_new_tokens: 50
agent:
  learning_rate: 5e-7
  n_epochs: 2
  kl_coef: 0.01
  kl_target: 2.0
  ent_coef: 0.001
  n_envs: 10
  sampling:
    temperature: 0.7
    min_new_tokens: 15
eval:
  samples_per_prompt: 2
  sampling:
    temperature: 0.7
    top_p: 1.0
    min_new_tokens: 15
  perplexity_model: null
  kl_samples: 0
