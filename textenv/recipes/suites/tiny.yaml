description: A tiny random GPT-2 on two toy tasks. It shows whether an algorithm learns, and not how it does on real text.
tasks:
  # Go on along the cycle a, b, c, a.
  cycle:
    model: tiny
    prompts: tiny_prompts.txt
    total_timesteps: 8000
    env: {scorer: textenv.tasks.exact.in_order, max_new_tokens: 3}
    eval: {perplexity_model: null, samples_per_prompt: 16, kl_samples: 8, sampling: {top_p: 1.0}}
    agent: {n_envs: 64, learning_rate: 3e-3, schedule: {decay: linear}, kl_coef: 0.02}
    algorithms:
      nlpo: {min_tokens_to_keep: 4}
      quark: {n_episodes: 256, pool_size: 256, pool_keeps: best, n_quantiles: 2, ent_coef: 0}
      sb3:PPO: {batch_size: 48}
  guess:
    model: tiny
    total_timesteps: 3000
    env: {id: TextGen-Guess-v0, max_new_tokens: 1, system_prompt: null}
    eval: {n_prompts: 100, samples_per_prompt: 2, kl_samples: 1, sampling: {top_p: 1.0}}
    agent: {n_envs: 64, learning_rate: 3e-3, schedule: {decay: linear}, kl_coef: 0.02}
    algorithms:
      nlpo: {min_tokens_to_keep: 4}
      quark: {not_run: Quark takes only episodes of one turn.}
