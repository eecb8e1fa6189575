from textenv.config.keys import expand_environment
from textenv.config.yaml_text import load_with_variables as load

__all__ = ["expand_environment", "load"]
