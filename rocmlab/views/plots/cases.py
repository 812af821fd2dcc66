"""A dot plot of cases: settings down the side, across the panels and in colour, and one measure."""

from __future__ import annotations

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rocmlab.views.grid_layout import Lineup
from rocmlab.views.labels import MARKS, Mark, short_labels
from rocmlab.views.plots.common import GRID, INK, MOST_POINTS, axis, figure, text
from rocmlab.views.plots.rows import MOST_ROWS, Label, arrange
from rocmlab.views.plots.scales import Scale
from rocmlab.views.view import Figure

Trace = dict[str, Any]

COLOURS = ("#2f7de1", "#e9a400", "#8f98a6")  # of a setting's values: no green or red, which are verdicts
# The least width that a figure gets, in pixels: beside another, and in a row of its own.
HALF, WHOLE = 520, 645
LEAST_AREA = 270  # a figure whose labels leave less of HALF asks for a row of its own
MONO = {"family": 'ui-monospace, "Cascadia Mono", Consolas, "DejaVu Sans Mono", monospace', "size": 11}
MONO_LETTER, LETTER, LINE, RIGHT = 6.65, 7, 15, 22  # pixels
MOST_LABELS = 80  # with more rows than this, only some are named
PANEL_GAP = 0.055  # of the area
_SERIOUS = ("bad", "warn", "odd")  # tones
_SHADE = "rgba(128,136,148,.07)"


def _fixed(lines: Sequence[str]) -> str:
    return "<br>".join(text(line).replace(" ", "\u00a0") for line in lines)


def _tick(label: Label) -> str:
    if not label.repeated:
        return _fixed(label.lines)
    same, own = label.lines[0][: label.repeated], label.lines[0][label.repeated :]
    return f'<span style="fill-opacity:.6">{_fixed([same])}</span>{_fixed([own])}'


def _thin(points: list[tuple[int, float]], of: int) -> list[tuple[int, float]]:
    """Keeps the extremes of each stretch, where the plot has `of` points in all."""
    step = math.ceil(2 * of / MOST_POINTS)
    if step <= 2:
        return points
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    return [pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)]


def _note(words: str, x: float, **more: Any) -> dict[str, Any]:
    above = {"xref": "paper", "yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
    return {"text": words, "x": x, **above, **more}


class CasePlot:
    """Points are given by the index of their result, which `customdata` holds for selecting by click."""

    def __init__(self, lineup: Lineup, coloured: bool = True) -> None:
        self.results = lineup.results
        self._panels, self._colours, self._rows = arrange(lineup, coloured)
        self._place = {place.number: at for at, place in enumerate(lineup.places)}
        self._names = short_labels([place.result for place in lineup.places])
        spots = list(zip(self._panels.of, self._rows.of, self._colours.of))
        sharing, seen, lanes = Counter(spots), Counter[tuple[int, int, int]](), len(self._colours.names)
        self._y = []
        for spot in spots:  # each colour has a lane of its row, and cases that share a lane spread over it
            within = (seen[spot] + 0.5) / sharing[spot]
            self._y.append(round(spot[1] + 0.8 * ((spot[2] + within) / lanes - 0.5), 3))
            seen[spot] += 1
        self._crowd, count = max(sharing.values(), default=1), len(self._rows.labels)
        self.spacious = self._crowd == 1 and count <= MOST_ROWS  # there is room for whiskers
        self.plain = self.spacious and lanes == len(self._panels.names) == 1  # and for more than one point
        lines = max((len(label.lines) for label in self._rows.labels), default=1)
        self._row_height: float = max(8 + LINE * lines, 11 * lanes + 4)
        if count > MOST_ROWS:
            self._row_height = LINE if count <= MOST_LABELS else 480 / count
        elif self._crowd > 1:
            self._row_height = max(self._row_height, min(16 + 4 * self._crowd * lanes, 90, 440 / count))

    def traces(
        self, name: str, points: Sequence[tuple[int, float]], tips: Mapping[int, str], **marker: Any
    ) -> list[Trace]:
        """One for each panel that has any of the points."""
        panels = defaultdict(list)
        for point in _thin(list(points), len(self.results)):
            panels[self._panels.of[self._place[point[0]]]].append(point)
        return [
            {
                "type": "scatter",
                "mode": "markers",
                "name": name,
                "legendgroup": name,
                "showlegend": not nth,
                "xaxis": f"x{panel + 1 if panel else ''}",
                "x": [value for _, value in some],
                "y": [self._y[self._place[index]] for index, _ in some],
                "customdata": [index for index, _ in some],
                "hovertext": [self._tip(index, tips[index]) for index, _ in some],
                "hoverinfo": "text",
                "marker": {"size": 10 if self.spacious else 7, **marker},
                "cliponaxis": False,
            }
            for nth, (panel, some) in enumerate(panels.items())
        ]

    def _tip(self, index: int, tip: str) -> str:
        parts = (self._names[self._place[index]], tip)
        return "<br>".join(
            text(line) for part in parts for line in textwrap.wrap(part, 60, max_lines=6, placeholder="…")
        )

    def marked(
        self,
        values: Mapping[int, float],
        tips: Mapping[int, str],
        words: Mapping[int, str] | None = None,
        marks: Mapping[str, Mark] = MARKS,
    ) -> list[Trace]:
        """A point's shape tells its word, by default the verdict. So does its colour, unless a setting's."""
        groups: dict[str, list[tuple[int, float]]] = {word: [] for word in marks}
        for index, value in values.items():
            groups[words[index] if words else self.results[index].shown].append((index, value))
        data = []
        for word in sorted(groups, key=lambda word: marks[word].tone in _SERIOUS):  # they are drawn on top
            mark = marks[word]
            data += self.traces(word, groups[word], tips, color=mark.colour, symbol=mark.marker)
        return self._by_setting(data, marks) if self._colours.names[1:] else data

    def _by_setting(self, data: list[Trace], marks: Mapping[str, Mark]) -> list[Trace]:
        """The legend gets entries of its own, since a trace now has several colours."""
        keys: dict[str, dict[str, Any]] = {
            text(name): {"color": colour, "symbol": "square"}
            for name, colour in zip(self._colours.names, COLOURS)
        }
        for trace in data:
            marker, mark = trace["marker"], marks[trace["name"]]
            rim = {"color": MARKS["wrong"].colour if mark.tone in _SERIOUS else INK, "width": 1.3}
            if mark.tone in _SERIOUS:
                marker |= {"size": marker["size"] + 2, "line": rim}
            keys[trace["name"]] = {"symbol": mark.marker.removesuffix("-open"), "color": _SHADE, "line": rim}
            marker["color"] = [COLOURS[self._colours.of[self._place[i]]] for i in trace["customdata"]]
            trace["showlegend"] = False
        empty = {"type": "scatter", "mode": "markers", "x": [None], "y": [None], "customdata": [None]}
        return [*data, *({**empty, "name": n, "marker": {"size": 10, **m}} for n, m in keys.items())]

    def _shapes(self, scale: Scale, line_at: float | None, beyond: str) -> list[dict[str, Any]]:
        labels, shapes = self._rows.labels, list[dict[str, Any]]()
        starts = [row for row, label in enumerate(labels) if not label.repeated]
        for panel in range(len(self._panels.names)):
            x = f"x{panel + 1 if panel else ''}"
            across = {"xref": f"{x} domain", "x0": 0, "x1": 1}
            down = {"xref": x, "yref": "paper", "y0": 0, "y1": 1, "x0": line_at}
            for row in range(0, len(labels), 2) if len(labels) <= MOST_ROWS else ():
                shapes.append(
                    {"type": "rect", **across, "y0": row - 0.5, "y1": row + 0.5, "fillcolor": _SHADE}
                )
            for row in starts[1:] if len(starts) < len(labels) <= MOST_ROWS else ():
                rule = {"color": "rgba(128,136,148,.5)", "width": 1}
                shapes.append({"type": "line", **across, "y0": row - 0.5, "y1": row - 0.5, "line": rule})
            if beyond:
                shapes.append({"type": "rect", **down, "x1": scale.end, "fillcolor": beyond})
            if line_at is not None:
                dashed = {"color": INK, "dash": "4px,3px", "width": 1.2}
                shapes.append({"type": "line", **down, "x1": line_at, "line": dashed})
        return [{"layer": "below", "line": {"width": 0}, **shape} for shape in shapes]

    def figure(
        self,
        title: str,
        about: str,
        data: list[Trace],
        scale: Scale,
        line_at: float | None = None,
        beyond: str = "",
    ) -> Figure:
        """`about` continues the title. `beyond` is a colour for all that lies beyond the line."""
        rows, panels = self._rows, self._panels.names
        count, step = (
            len(rows.labels),
            1 if len(rows.labels) <= MOST_LABELS else math.ceil(20 / self._row_height),
        )
        ticks = {row: rows.labels[row] for row in range(0, count, step)}
        left = 14 + MONO_LETTER * max(len(line) for label in ticks.values() for line in label.lines)
        wide = len(panels) > 1 or HALF - left - RIGHT < LEAST_AREA
        least = WHOLE if wide else HALF
        share = (1 - PANEL_GAP * (len(panels) - 1)) / len(panels)
        layout: dict[str, Any] = {}
        notes = []
        area = least - left - RIGHT
        gap = PANEL_GAP * area if panels[1:] else math.inf
        for panel, name in enumerate(panels):
            start = panel * (share + PANEL_GAP)
            layout[f"xaxis{panel + 1 if panel else ''}"] = scale.axis(
                share * area, gap, domain=[start, min(1, start + share)], fixedrange=True
            )
            if name:
                notes.append(_note(f"<b>{text(name)}</b>", start + share / 2, xanchor="center", yshift=2))
        if rows.heading:
            heading = f"<b>{_fixed(rows.heading)}</b>"
            notes.append(_note(heading, 0, xanchor="right", xshift=-7, align="left", font=MONO))
        edge = max(0.5, LINE / 2 / self._row_height)  # in rows: the first and last labels need their room
        layout["yaxis"] = axis(
            tickvals=list(ticks),
            ticktext=[_tick(label if step == 1 else Label(label.lines)) for label in ticks.values()],
            tickfont=MONO,
            ticklabelstandoff=8,
            range=[count - 1 + edge, -edge],
            showgrid=count > MOST_ROWS,
            gridcolor=GRID,
            fixedrange=True,
        )
        entries = sum(52 + LETTER * len(trace["name"]) for trace in data if trace.get("showlegend", True))
        said = textwrap.wrap(f"{title} {about}", least // LETTER - 2, max_lines=2, placeholder="…")
        legend = 12 + 18 * len(said)
        top = legend + 6 + 21 * math.ceil(entries / (least - 60))
        top += 6 + LINE * max(len(rows.heading), len(panels) > 1)
        height = round(top + self._row_height * count + 34)
        plot = figure(
            title,
            data,
            height,
            **layout,
            margin={"l": round(left), "r": RIGHT, "t": top, "b": 34, "autoexpand": False},
            legend={
                "orientation": "h",
                **{"xref": "container", "x": 0, "xanchor": "left"},
                **{"yref": "container", "y": 1 - legend / height, "yanchor": "top"},
                **{"itemclick": False, "itemdoubleclick": False, "tracegroupgap": 0, "traceorder": "normal"},
            },
            annotations=notes,
            shapes=self._shapes(scale, line_at, beyond),
            meta={"wide": wide},
        )
        rest = "<br>".join(map(text, said)).removeprefix(text(title))
        plot["layout"]["title"]["text"] += f'<span style="font-size:12px;fill-opacity:.75">{rest}</span>'
        return plot
