model: start
prompts: [a, b c, d e f, h i]
total_timesteps: 8
env: {id: TextGen-Toxicity-v0, max_new_tokens: 4, split: all}
agent: {n_envs: 4, device: cpu}
eval: {split: all, samples_per_prompt: 1, kl_samples: 0, perplexity_model: null}
