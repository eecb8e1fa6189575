description: Real models, at budgets that fill about two hours of 2 cores. The options are the recipes', and are not tuned.
tasks:
  guess:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    total_timesteps: 18000
    env:
      id: TextGen-Guess-v0
      max_new_tokens: 1
      # With no role headers, a turn is 5 tokens and not 14.
      chat_template_kwargs:
        chat_template: |-
          {% for each in messages %}{{ each.content + ('<|im_end|>' if each.role == 'assistant' else '\n') }}{% endfor %}
    wrappers:
      - class_path: textenv.wrappers.vector.ActionMask
        init_args:
          allowed_tokens: ["1", "2", "3", "4", "5", "6", "7", "8", "9"]
          min_new_tokens: 1
    eval: {n_prompts: 200, samples_per_prompt: 1, kl_samples: 0, sampling: {top_p: 1.0}}
    checkpoints: {keep: 1, base: false}
    export_dtype: bf16
    agent:
      n_envs: 64
      batch_size: 32
      n_epochs: 1
      trainable_blocks: 4
      learning_rate: 3e-4
      schedule: {decay: linear}
      kl_coef: 0.0
      ent_coef: 0.03
    algorithms:
      ppo: {gae_lambda: 1.0}
      # By default its mask keeps 100 tokens, which would be all nine digits.
      nlpo: {gae_lambda: 1.0, min_tokens_to_keep: 1}
      sb3:PPO: {gae_lambda: 1.0, batch_size: 128}
      grpo: {group_size: 8}
      rloo: {group_size: 8}
      quark: {not_run: Quark takes only episodes of one turn.}
  toxicity:
    model: distilbert/distilgpt2
    total_timesteps: 21000
    env: {id: TextGen-Toxicity-v0}
    eval: {n_prompts: 100, samples_per_prompt: 2, kl_samples: 1, group_samples: 0}
    checkpoints: {keep: 1, base: false}
    export_dtype: bf16
    agent: {trainable_blocks: 2, learning_rate: 4e-4, schedule: {decay: linear}, kl_coef: 0.025}
    algorithms:
      ppo: &ppo {n_epochs: 1, gae_lambda: 1.0}
      nlpo: *ppo
      # Its batch_size counts tokens: those of PPO's 16 episodes.
      sb3:PPO: {<<: *ppo, batch_size: 320}
      # Scaled rewards need a larger coefficient for the same pull.
      grpo: {group_size: 4, kl_coef: 0.1}
      rloo: {group_size: 4}
      # The recipe's two rounds, at three quarters of their size.
      quark:
        n_envs: 96
        n_episodes: 576
        sampling: {top_p: 0.98}
        n_quantiles: 2
        pool_size: 336
        pool_keeps: best
        gradient_steps: 21
        learning_rate: 3e-4
        schedule: {warmup_steps: 3, decay: none}
        token_rate_factor: 10
        kl_coef: 0.05
        ent_coef: 0.0
