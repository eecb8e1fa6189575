"""Draws tokens from a model."""
