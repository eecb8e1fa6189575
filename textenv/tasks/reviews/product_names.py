"""The default products of `TextGen-Reviews-v0`: model-written kinds of goods, under made-up brands."""

from textenv.tasks import packaged


def product_names() -> list[dict[str, str]]:
    """No kind of goods is in both splits."""
    parts = packaged("products")
    return [
        {"product": f"{brand} {kind}", "split": split}
        for split, kinds in parts["goods"].items()
        for kind in kinds
        for brand in parts["brands"]
    ]
