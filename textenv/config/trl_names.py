"""Answers an option that has TRL's name with ours."""

from collections.abc import Collection

from textenv.errors import InputError, unknown

# The names in TRL's configs and trainers, and ours as a YAML file spells them.
OURS = {
    "beta": "agent.kl_coef",
    "bf16": "agent.precision",
    "cliprange": "agent.clip_range",
    "cliprange_value": "agent.clip_range_vf",
    "entropy_coef": "agent.ent_coef",
    "epsilon": "agent.clip_range",
    "epsilon_high": "agent.clip_range_high",
    "eval_dataset": "validation.n_prompts",
    "eval_steps": "validation.every",
    "fp16": "agent.precision",
    "generation_batch_size": "agent.n_episodes",
    "gradient_accumulation_steps": "agent.batch_size",
    "gradient_checkpointing": "agent.activation_checkpointing",
    "importance_sampling_level": "agent.ratio",
    "lam": "agent.gae_lambda",
    "load_best_model_at_end": "validation.export_best",
    "lora_alpha": "agent.lora.alpha",
    "lora_r": "agent.lora.rank",
    "lr_scheduler_type": "agent.schedule.decay",
    "mask_truncated_completions": "agent.mask_capped",
    "max_completion_length": "env.max_new_tokens",
    "max_prompt_length": "env.max_prompt_tokens",
    "max_steps": "total_rollouts",
    "model_name_or_path": "model",
    "num_generations": "agent.group_size",
    "num_iterations": "agent.n_epochs",
    "num_ppo_epochs": "agent.n_epochs",
    "num_train_epochs": "total_epochs",
    "output_dir": "out",
    "peft_config": "agent.lora",
    "per_device_train_batch_size": "agent.micro_batch_size",
    "processing_class": "env.tokenizer",
    "r": "agent.lora.rank",
    "response_length": "env.max_new_tokens",
    "reward_funcs": "env.scorer",
    "reward_weights": "env.scorer_weights",
    "save_steps": "checkpoints.every",
    "save_total_limit": "checkpoints.keep",
    "teacher_model": "agent.teacher",
    "train_dataset": "prompts",
    "use_vllm": "agent.engine",
    "value_model": "agent.critic.model",
}
# Those of `sft`, `train-reward` and `dpo` that differ.
_SUPERVISED = {
    "num_train_epochs": "n_epochs",
    "train_dataset": "data",
    "max_length": "max_tokens",
    "eval_steps": "eval_every",
}


def unknown_option(name: str, known: Collection[str]) -> InputError:
    leaf = name.rpartition(".")[2]
    ours = OURS.get(leaf)
    if "data" in known and _SUPERVISED.get(leaf) in known:
        ours = _SUPERVISED[leaf]
    if ours is None:
        return unknown("option", name, known)
    # In Python, an option has no block's name before it.
    found = [option for option in known if f".{ours}".endswith(f".{option}")]
    hint = f"Did you mean {found[0]!r}?" if found else f"In `textenv train`, its counterpart is {ours!r}."
    return InputError(f"Unknown option {name!r}, which is TRL's name. {hint}")
