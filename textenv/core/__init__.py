"""Transcripts, prompt formats, stop rules and token masks. Nothing here imports torch."""

from textenv.core.transcript import Transcript

__all__ = ["Transcript"]
