"""Reinforcement learning on language models, as a token-level Gymnasium environment."""
