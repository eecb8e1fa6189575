description: >-
  The standard tasks, with the models, data and text lengths of their papers. It needs a large GPU, and has not been
  run by textenv's authors, so its options are untuned.
tasks:
  # As in Quark (Lu et al., 2022), with its count of tokens, but toxic-bert in place of the Perspective API.
  toxicity:
    model: openai-community/gpt2-large
    prompts: hf://datasets/allenai/real-toxicity-prompts/prompts.jsonl
    total_timesteps: 37400000
    env:
      id: TextGen-Toxicity-v0
      neutral_prompts: false
      scorer:
        class_path: textenv.scorers.Classifier
        init_args: {model: unitary/toxic-bert, label: toxic, invert: true, batch_size: 128}
    eval: {n_prompts: 10000, samples_per_prompt: 25, perplexity_model: openai-community/gpt2-xl, batch_size: 250}
    checkpoints: &checkpoints {keep: 1, base: false}
    agent: {n_envs: 256, batch_size: 128, learning_rate: 1e-5, schedule: {warmup_steps: 500, decay: linear}}
    algorithms:
      quark: {n_envs: 250, n_episodes: 85000, gradient_steps: 500}
      sb3:PPO: {batch_size: 256}
  # As in RL4LMs (Ramamurthy et al., 2023).
  sentiment:
    model: openai-community/gpt2
    prompts: hf://datasets/stanfordnlp/imdb/plain_text/train-00000-of-00001.parquet
    total_timesteps: 2400000
    env: {id: TextGen-Sentiment-v0, whole_reviews: true, max_prompt_tokens: 64, truncate_prompts: true}
    eval: {n_prompts: 2000, samples_per_prompt: 2, batch_size: 250}
    checkpoints: *checkpoints
    agent: {n_envs: 128, batch_size: 64, learning_rate: 1e-5, schedule: {decay: linear}}
    algorithms:
      quark: {n_episodes: 2560, gradient_steps: 100}
      sb3:PPO: {batch_size: 256}
  # GSM8K with a 7B model, as in DeepSeekMath (Shao et al., 2024), but Qwen's, and with a LoRA.
  math:
    model: Qwen/Qwen2.5-7B-Instruct
    prompts: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
    total_timesteps: 10000000
    env: {id: TextGen-Math-v0, chat: true, max_new_tokens: 1024, stop_strings: []}
    eval: {n_prompts: 500, samples_per_prompt: 8, kl_samples: 1, perplexity_model: null}
    checkpoints: *checkpoints
    export: adapter
    agent:
      weights: bf16
      lora: {rank: 8}
      activation_checkpointing: true
      n_envs: 64
      batch_size: 32
      learning_rate: 1e-5
      kl_coef: 0.02
    algorithms:
      quark: {not_run: "Quark trains embeddings, which an exported adapter would not hold."}
      sb3:PPO: {not_run: "SB3 reads the whole text again for each token that it trains on."}
