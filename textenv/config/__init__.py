"""Reads options from signatures and their values from YAML, and imports the code that a setting names."""
