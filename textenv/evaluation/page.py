"""Parts of a self-contained HTML page. Every function escapes the text that it is given."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np

ASSETS = Path(__file__).with_name("assets")
MOST_POINTS = 500

Line = Sequence[tuple[float, float]]


class Html(str):
    """Text that is already markup."""


class Series(NamedTuple):
    """`style` is "line", "dots" or "both". Series with the same `colour`, a number, are drawn alike."""

    label: str
    points: Line
    style: str = "line"
    colour: int | None = None


class Mark(NamedTuple):
    """A line at `at`, with the chart shaded from `since` up to it."""

    label: str
    since: float
    at: float


def tag(element: str, *children: str, **attributes: object) -> Html:
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    content = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{element}{written}>{content}</{element}>")


def asset(name: str) -> Html:
    return Html((ASSETS / name).read_text(encoding="utf-8"))


def script_data(value: object) -> Html:
    """JSON that cannot end the element that holds it."""
    return Html(json.dumps(value, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c"))


def page(title: str, *body: str) -> str:
    sources = ("uPlot.iife.min.js", "charts.js", "episodes.js")
    script = Html("\n".join([f"/* uPlot: {asset('uPlot.LICENSE.txt')} */", *map(asset, sources)]))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The browser itself then refuses any other script, and any request.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    meta = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    )
    head = tag("head", meta, tag("title", title), tag("style", asset("uPlot.min.css"), asset("page.css")))
    html = tag("html", head, tag("body", tag("main", *body), tag("script", script)), lang="en")
    # A prompt may hold half of a surrogate pair, which no file can.
    return f"<!doctype html>{html}".encode(errors="replace").decode()


def section(heading: str, *children: str) -> Html:
    """Empty if its children are."""
    if not any(children):
        return Html()
    return tag("section", tag("h2", heading), *children, id=heading.lower().replace(" ", "-"))


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def folded(text: str, is_toxic: bool, summary: str = "Toxic: click to show") -> Html:
    shown = text if isinstance(text, Html) else tag("div", text, class_="text")
    return tag("details", tag("summary", summary), shown, class_="toxic") if is_toxic else shown


def table(rows: Sequence[Sequence[str]], kind: str) -> Html:
    header, *others = rows
    head = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in others))
    # It may scroll sideways, so the keyboard must reach it.
    return tag("div", tag("table", head, body), class_=f"table {kind}", tabindex=0)


def chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    marks: Sequence[Mark] = (),
    caption: str = "",
    is_share: bool = False,
) -> Html:
    """`charts.js` draws it. Empty if there is nothing to draw."""
    drawn = [each._asdict() | {"points": points} for each in series if (points := _thinned(each.points))]
    if not drawn:
        return Html()
    spec = {"x": x_label, "series": drawn, "marks": [mark._asdict() for mark in marks], "share": is_share}
    ends = [
        f"{each['label']} from {each['points'][1][0]:.3g} to {each['points'][1][-1]:.3g}" for each in drawn
    ]
    plot = tag(
        "div",
        class_="plot",
        role="img",
        aria_label=f"{title}: {'; '.join(ends)}",
        data_chart=json.dumps(spec, separators=(",", ":")),
    )
    return tag("figure", tag("figcaption", tag("b", title), tag("small", caption)), plot)


def _thinned(line: Line) -> list[list[float]]:
    """The x values, in order, and the y values. Of a long line, each point is the mean of its neighbours."""
    points = np.array([point for point in line if math.isfinite(point[0] + point[1])], dtype=float)
    if not len(points):
        return []
    points = points[points[:, 0].argsort(kind="stable")]
    if len(points) > MOST_POINTS:
        starts = np.linspace(0, len(points), MOST_POINTS, endpoint=False).astype(int)
        sizes = np.diff([*starts, len(points)])
        points = np.column_stack(
            [points[starts + sizes // 2, 0], np.add.reduceat(points[:, 1], starts) / sizes]
        )
    return [[float(f"{x:.9g}") for x in points[:, 0]], [float(f"{y:.5g}") for y in points[:, 1]]]
