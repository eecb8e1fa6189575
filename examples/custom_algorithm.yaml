algo: custom_algorithm.py:BestOf
model: distilbert/distilgpt2
total_timesteps: 10000
env:
  id: TextGen-Toxicity-v0
agent:
  keep: 0.25
  learning_rate: 1e-4
