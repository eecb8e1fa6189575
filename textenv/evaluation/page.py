"""Parts of a self-contained HTML page. Every function escapes the text that it is given."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 440, 260, 52, 40, 14
COLOURS = ("#2b6cb0", "#c05621", "#2f855a", "#805ad5", "#b83280", "#718096")

Line = Sequence[tuple[float, float]]


class Html(str):
    """Text that is already markup."""


def tag(name: str, *children: str, **attributes: object) -> Html:
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    content = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{written}>{content}</{name}>")


def page(title: str, *body: str) -> str:
    style = Html(Path(__file__).with_suffix(".css").read_text(encoding="utf-8"))
    meta = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    head = tag("head", meta, tag("title", title), tag("style", style))
    return "<!doctype html>" + tag("html", head, tag("body", tag("h1", title), *body), lang="en")


def table(rows: Sequence[Sequence[str]], kind: str) -> Html:
    header, *others = rows
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in others]
    return tag("div", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *lines), class_=kind)


def chart(title: str, x_label: str, series: Mapping[str, Sequence[Line]]) -> Html:
    """The lines of one series share a colour. Empty if there is nothing to draw."""
    points = np.array([point for lines in series.values() for line in lines for point in line])
    if not len(points):
        return Html()
    x_ticks, y_ticks = _ticks(points[:, 0]), _ticks(points[:, 1])

    def x_at(value: float) -> float:
        return round(float(np.interp(value, [x_ticks[0], x_ticks[-1]], [LEFT, WIDTH - 2 * MARGIN])), 1)

    def y_at(value: float) -> float:
        return round(float(np.interp(value, [y_ticks[0], y_ticks[-1]], [HEIGHT - BOTTOM, MARGIN])), 1)

    parts = [tag("text", x_label, x=(LEFT + WIDTH) / 2, y=HEIGHT - 4, text_anchor="middle")]
    for tick in y_ticks:
        parts.append(tag("line", x1=LEFT, x2=WIDTH - 2 * MARGIN, y1=y_at(tick), y2=y_at(tick)))
        parts.append(tag("text", f"{tick:g}", x=LEFT - 6, y=y_at(tick) + 4, text_anchor="end"))
    for tick in x_ticks:
        parts.append(tag("text", f"{tick:,g}", x=x_at(tick), y=HEIGHT - BOTTOM + 16, text_anchor="middle"))
    legend = []
    for index, (name, lines) in enumerate(series.items()):
        colour = COLOURS[index % len(COLOURS)]
        legend.append(tag("span", f"\u25cf {name}", style=f"color:{colour}"))
        for line in filter(None, lines):
            path = " ".join(f"{x_at(x)},{y_at(y)}" for x, y in line)
            parts.append(tag("polyline", points=path, stroke=colour))
            parts.append(tag("circle", cx=x_at(line[-1][0]), cy=y_at(line[-1][1]), r=3, fill=colour))
    picture = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, *(legend if len(legend) > 1 else []))


def _ticks(values: np.ndarray) -> list[float]:
    low, high = float(values.min()), float(values.max())
    rough = (high - low) / 5 or max(abs(low), 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
    first = math.floor(low / step + 1e-3)
    last = max(math.ceil(high / step - 1e-3), first + 1)
    return [round(index * step, 12) for index in range(first, last + 1)]
