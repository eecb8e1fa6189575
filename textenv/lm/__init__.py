"""Loading, decoding and log-probs: the only code that knows the insides of a transformers model."""

__all__: list[str] = []
