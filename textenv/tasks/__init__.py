"""One module an env id."""

__all__: list[str] = []
