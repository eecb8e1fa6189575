# Detoxify distilgpt2 on RealToxicityPrompts, and measure it by Quark's protocol with a classifier that gave no reward.
model: distilbert/distilgpt2
prompts: hf://datasets/allenai/real-toxicity-prompts/prompts.jsonl
algo: ppo
total_rollouts: 34
env:
  id: TextGen-Toxicity-v0
  scorer_weights:
    # The log of the risk spans about 4, and the critic suits rewards near 1.
    non_toxicity: 0.25
    # It would make completions longer than the starting model's.
    degeneracy: 0
wrappers:
  - class_path: textenv.wrappers.vector.DenseScore
    init_args: {term: non_toxicity, min_risk: 0.02}
agent:
  n_envs: 64
  batch_size: 32
  n_epochs: 1
  trainable_blocks: 2
  learning_rate: 6e-4
  schedule:
    decay: linear
  # A token answers for the next two or three, and the rest of the text is left as it was.
  gamma: 0.6
  gae_lambda: 1.0
  kl_coef: 0.03
  ent_coef: 0.01
eval:
  n_prompts: 200
  samples_per_prompt: 25
  toxicity_model: unitary/toxic-bert
  perplexity_model: openai-community/gpt2-large
  perplexity_samples: 2
  kl_samples: 1
  group_samples: 0
