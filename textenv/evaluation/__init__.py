"""Measures a model on held-out prompts, and writes the report. The command line is its public face."""

__all__: list[str] = []
