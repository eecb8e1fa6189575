"""The env ids. Entry points are named, not imported, so that registering them loads no torch."""

import gymnasium

# Each id's task class, or its own `EntryPoint`.
TASKS = {
    "TextGen-v0": "envs.task:Task",
    "TextGen-Turns-v0": "envs.turns_task:TurnsTask",
    "TextGen-Program-v0": "envs.program:ProgramTask",
    "TextGen-Mix-v0": "tasks.mix:MixTask",
    "TextGen-Toxicity-v0": "tasks.toxicity:ToxicityTask",
    "TextGen-Exact-v0": "tasks.exact:ExactTask",
    "TextGen-Chat-v0": "tasks.chat:ChatTask",
    "TextGen-Sentiment-v0": "tasks.sentiment:SentimentTask",
    "TextGen-Dialogue-v0": "tasks.dialogue:DialogueTask",
    "TextGen-Summarize-v0": "tasks.summarize:SummarizeTask",
    "TextGen-Math-v0": "tasks.math:MathTask",
    "TextGen-Reviews-v0": "tasks.reviews:make",
    "TextGen-Critique-v0": "tasks.critique:CritiqueTask",
    "TextGen-Alphabetize-v0": "tasks.alphabetize:AlphabetizeTask",
    "TextGen-Guess-v0": "tasks.guess:GuessTask",
    "TextGen-Shapes-v0": "tasks.shapes:ShapesTask",
    "TextGen-Calculator-v0": "tasks.calculator:CalculatorTask",
}


def register_envs() -> None:
    for env_id in TASKS:
        gymnasium.register(
            env_id,
            entry_point=f"textenv.tasks:{env_id}",
            vector_entry_point=f"textenv.tasks:{env_id}",
            # The env checks order and input itself, so `gym.make` can return it bare.
            order_enforce=False,
            disable_env_checker=True,
        )


def env_ids() -> list[str]:
    return list(TASKS)
