"""Plays episodes on an env, and hands them to an algorithm."""
