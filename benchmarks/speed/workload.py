"""The standard workload, and the loop that each side runs. It imports nothing that a peer may lack."""

import json
import resource
import sys
import time
from collections.abc import Callable

MODEL = "distilbert/distilgpt2"
REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
THREADS = 2
EPISODES = 32
NEW_TOKENS = 20
MINIBATCH = 16
EPOCHS = 2
KL_COEF = 0.05
LEARNING_RATE = 1e-5
REPLY_MARK = "@result "


def serve(iteration: Callable[[list[str]], int]) -> None:
    """Times one iteration for each line of prompts on standard input. It returns the tokens it generated."""
    for line in sys.stdin:
        prompts = json.loads(line)
        start = time.perf_counter()
        tokens = iteration(prompts)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
        print(REPLY_MARK + json.dumps({"seconds": seconds, "tokens": tokens, "peak_mib": peak}), flush=True)
