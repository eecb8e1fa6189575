"""Reads options from signatures, and imports the code that a setting names."""
