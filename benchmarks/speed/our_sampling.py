"""Sampling alone, with an agent's `generate`: text in, text out."""

from ours import make_agent, make_envs
from workload import Turns

if __name__ == "__main__":
    turns = Turns()
    agent = make_agent(turns.work, make_envs(turns.work))
    for prompts in turns:
        texts = agent.generate([prompt for prompt in prompts for _ in range(turns.work.group_size)])
        turns.end(sum(map(len, agent.policy.lm.tokenizer(texts)["input_ids"])))
