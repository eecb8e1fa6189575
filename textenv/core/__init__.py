"""Transcripts, prompt formats, stop rules and token masks. Nothing here imports torch."""
