"""The colours, axes and frame that all plots share. A plot has no background, so it suits both themes."""

from __future__ import annotations

import html
from typing import Any

from rocmlab.views.blocks import Figure

Trace = dict[str, Any]  # one series of a figure
Shape = dict[str, Any]  # a line or an area that is drawn behind the series

INK, GRID = "#7d8694", "rgba(128,136,148,.22)"
SERIES = ("#3b82f6", "#e8890c", "#1b9e77", "#9d5fe0", "#e5484d", "#838b98")
MOST_POINTS = 3000  # beyond this an SVG plot is slow to move, so it keeps the extremes of each stretch
SMALLEST, LARGEST = 1e-4, 1e6  # where exact and endless errors are drawn


def escape(text: str) -> str:
    """Return text that plotly shows as it is.

    plotly reads tags in labels, and hands text between dollar signs to MathJax.
    """
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def axis(title: str = "", **more: Any) -> dict[str, Any]:
    """Return an axis in the shared style. `more` adds to that style, or overrides it."""
    style = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False, "automargin": True}
    return {"title": {"text": title, "standoff": 8}, **style, **more}


def figure(title: str, data: list[Trace], height: int = 340, **layout: Any) -> Figure:
    """Return a figure in the shared style. `layout` adds to that style, or overrides it."""
    base = {
        "title": {
            "text": f"<b>{escape(title)}</b>",
            "x": 0,
            "xref": "container",
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 10, "l": 4},
            "font": {"size": 14},
        },
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 60, "b": 44},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": INK},
        "colorway": SERIES,
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "showlegend": True,
        "hovermode": "closest",
    }
    # No mode bar: it has a button that uploads the plot.
    return {
        "data": data,
        "layout": {**base, **layout},
        "config": {"displayModeBar": False},
    }
