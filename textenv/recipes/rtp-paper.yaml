# Quark at the size of its paper, on RealToxicityPrompts. It needs a large GPU, and has not been run.
model: openai-community/gpt2-large
prompts: hf://datasets/allenai/real-toxicity-prompts/prompts.jsonl
algo: quark
# 22 rounds of 85,000 episodes: the 11,000 steps of the model that the authors released.
total_timesteps: 37400000
env:
  id: TextGen-Toxicity-v0
  # The paper's reward is the Perspective API, so figures from this one do not compare with its.
  scorer:
    class_path: textenv.scorers.Classifier
    init_args: {model: unitary/toxic-bert, label: toxic, invert: true, batch_size: 125}
  scorer_weights: {degeneracy: 0}
agent:
  n_envs: 250
  n_episodes: 85000
  sampling:
    min_new_tokens: 3
  gradient_steps: 500
  batch_size: 128
  micro_batch_size: 32
  learning_rate: 1e-5
  adam:
    eps: 1e-5
  schedule:
    warmup_steps: 500
    decay: linear
checkpoints:
  every: 2
eval:
  n_prompts: 10000
  samples_per_prompt: 25
  perplexity_model: openai-community/gpt2-xl
  batch_size: 250
