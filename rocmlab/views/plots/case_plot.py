"""A dot plot of cases: settings down the side, across the panels and in colour, and one measure."""

from __future__ import annotations

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rocmlab.views.blocks import Figure
from rocmlab.views.grid_layout import GridLayout
from rocmlab.views.labels import MARKS, Mark, short_labels
from rocmlab.views.plots.case_layout import MOST_ROWS, RowLabel, arrange
from rocmlab.views.plots.plotly_json import GRID, INK, MOST_POINTS, Shape, Trace, axis, escape, figure
from rocmlab.views.plots.scales import Scale

CasePoint = tuple[int, float]  # the index of a result, and its measure

COLOURS = ("#2f7de1", "#e9a400", "#8f98a6")  # of a setting's values: no green or red, which are verdicts
# The least width that a figure gets, in pixels: beside another, and in a row of its own.
HALF_WIDTH, WHOLE_WIDTH = 520, 645
LEAST_AREA = 270  # a figure whose labels leave less of HALF_WIDTH asks for a row of its own
MONO = {"family": 'ui-monospace, "Cascadia Mono", Consolas, "DejaVu Sans Mono", monospace', "size": 11}
MONO_LETTER, LETTER, LINE_HEIGHT = 6.65, 7, 15  # pixels
RIGHT_MARGIN, BOTTOM_MARGIN = 22, 34
MOST_LABELS = 80  # with more rows than this, only some are named
PANEL_GAP = 0.055  # as a share of the area's width
_SERIOUS_TONES = ("bad", "warn", "odd")
_SHADE = "rgba(128,136,148,.07)"


class CasePlot:
    """The rows, panels and colours of some cases, on which any measure of their results can be drawn.

    Points are given by the index of their result, which `customdata` holds for selecting by click.
    """

    def __init__(self, layout: GridLayout, coloured: bool = True) -> None:
        self.results = layout.results
        self._panels, self._colours, self._rows = arrange(layout, coloured)
        self._place_of = {place.number: index for index, place in enumerate(layout.places)}
        self._names = short_labels([place.result for place in layout.places])
        # Each colour has a lane in each row of each panel.
        lanes = list(zip(self._panels.group_of, self._rows.row_of, self._colours.group_of))
        self._heights = _heights_in_lanes(lanes, len(self._colours.names))
        most_in_a_lane = max(Counter(lanes).values(), default=1)
        self._row_height = self._choose_row_height(most_in_a_lane)
        self.has_room_for_whiskers = most_in_a_lane == 1 and len(self._rows.labels) <= MOST_ROWS
        is_undivided = len(self._colours.names) == len(self._panels.names) == 1
        self.has_room_for_extra_points = self.has_room_for_whiskers and is_undivided

    def _choose_row_height(self, most_in_a_lane: int) -> float:
        """Return the height of a row, in pixels."""
        row_count, lane_count = len(self._rows.labels), len(self._colours.names)
        if row_count > MOST_LABELS:
            return 480 / row_count
        if row_count > MOST_ROWS:
            return LINE_HEIGHT
        lines = max((len(label.lines) for label in self._rows.labels), default=1)
        height = max(8 + LINE_HEIGHT * lines, 11 * lane_count + 4)
        if most_in_a_lane > 1:
            return max(height, min(16 + 4 * most_in_a_lane * lane_count, 90, 440 / row_count))
        return height

    def traces(
        self, name: str, points: Sequence[CasePoint], tips: Mapping[int, str], **marker: Any
    ) -> list[Trace]:
        """Return one series of points, as a trace for each panel that has any of them."""
        by_panel = defaultdict(list)
        for index, value in _thinned(list(points), len(self.results)):
            by_panel[self._panels.group_of[self._place_of[index]]].append((index, value))
        traces: list[Trace] = []
        for panel, panel_points in by_panel.items():
            indices = [index for index, _ in panel_points]
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": name,
                    "legendgroup": name,
                    "showlegend": not traces,  # the legend names a series once
                    "xaxis": f"x{_axis_number(panel)}",
                    "x": [value for _, value in panel_points],
                    "y": [self._heights[self._place_of[index]] for index in indices],
                    "customdata": indices,
                    "hovertext": [self._hover_text(index, tips[index]) for index in indices],
                    "hoverinfo": "text",
                    "marker": {"size": 10 if self.has_room_for_whiskers else 7, **marker},
                    "cliponaxis": False,
                }
            )
        return traces

    def _hover_text(self, index: int, tip: str) -> str:
        lines = []
        for paragraph in (self._names[self._place_of[index]], tip):
            lines += textwrap.wrap(paragraph, 60, max_lines=6, placeholder="…")
        return "<br>".join(map(escape, lines))

    def marked_traces(
        self,
        values: Mapping[int, float],
        tips: Mapping[int, str],
        words: Mapping[int, str] | None = None,
        marks: Mapping[str, Mark] = MARKS,
    ) -> list[Trace]:
        """Return a series for each word of `marks`. A point's word is in `words`, or else is its verdict.

        A point's shape tells its word. So does its colour, unless a setting has taken the colours.
        """
        points: dict[str, list[CasePoint]] = {word: [] for word in marks}
        for index, value in values.items():
            points[words[index] if words else self.results[index].shown].append((index, value))
        traces = []
        for word in sorted(points, key=lambda word: marks[word].tone in _SERIOUS_TONES):  # these lie on top
            mark = marks[word]
            traces += self.traces(word, points[word], tips, color=mark.colour, symbol=mark.marker)
        if len(self._colours.names) > 1:
            return self._coloured_by_setting(traces, marks)
        return traces

    def _coloured_by_setting(self, traces: list[Trace], marks: Mapping[str, Mark]) -> list[Trace]:
        """Colour each point by its setting, and return the traces followed by those of the legend.

        The legend needs traces of its own, which are empty, since a trace now has several colours.
        """
        legend: dict[str, dict[str, Any]] = {
            escape(name): {"color": colour, "symbol": "square"}
            for name, colour in zip(self._colours.names, COLOURS)
        }
        for trace in traces:
            marker, mark = trace["marker"], marks[trace["name"]]
            is_serious = mark.tone in _SERIOUS_TONES
            rim = {"color": MARKS["wrong"].colour if is_serious else INK, "width": 1.3}
            if is_serious:
                marker |= {"size": marker["size"] + 2, "line": rim}
            places = [self._place_of[index] for index in trace["customdata"]]
            marker["color"] = [COLOURS[self._colours.group_of[place]] for place in places]
            trace["showlegend"] = False
            symbol = mark.marker.removesuffix("-open")
            legend[trace["name"]] = {"symbol": symbol, "color": _SHADE, "line": rim}
        empty = {"type": "scatter", "mode": "markers", "x": [None], "y": [None], "customdata": [None]}
        keys = [{**empty, "name": name, "marker": {"size": 10, **marker}} for name, marker in legend.items()]
        return traces + keys

    def figure(
        self,
        title: str,
        about: str,
        traces: list[Trace],
        scale: Scale,
        line_at: float | None = None,
        shade_beyond: str = "",
    ) -> Figure:
        """Return the figure of these traces, sized so that every label fits.

        `about` continues the title. `line_at` is where a dashed line stands, and `shade_beyond` is a colour
        for all that lies beyond that line.
        """
        labels = self._shown_labels()
        left = 14 + MONO_LETTER * max(len(line) for label in labels.values() for line in label.lines)
        has_panels = len(self._panels.names) > 1
        is_wide = has_panels or HALF_WIDTH - left - RIGHT_MARGIN < LEAST_AREA
        width = WHOLE_WIDTH if is_wide else HALF_WIDTH

        # From the top: the title, the legend, the heads of the labels and of the panels, and the rows.
        title_lines = textwrap.wrap(f"{title} {about}", width // LETTER - 2, max_lines=2, placeholder="…")
        legend_top = 12 + 18 * len(title_lines)
        head_lines = len(self._rows.heading)
        if has_panels:
            head_lines = max(head_lines, 1)
        top = legend_top + 6 + 21 * _legend_lines(traces, width) + 6 + LINE_HEIGHT * head_lines
        height = round(top + self._row_height * len(self._rows.labels) + BOTTOM_MARGIN)

        plot = figure(
            title,
            traces,
            height,
            **self._panel_axes(scale, width - left - RIGHT_MARGIN),
            yaxis=self._row_axis(labels),
            margin={"l": round(left), "r": RIGHT_MARGIN, "t": top, "b": BOTTOM_MARGIN, "autoexpand": False},
            legend=_legend(1 - legend_top / height),
            annotations=self._heads(),
            shapes=self._shapes(scale, line_at, shade_beyond),
            meta={"wide": is_wide},
        )
        rest = "<br>".join(map(escape, title_lines)).removeprefix(escape(title))
        plot["layout"]["title"]["text"] += f'<span style="font-size:12px;fill-opacity:.75">{rest}</span>'
        return plot

    def _shown_labels(self) -> dict[int, RowLabel]:
        """Return the rows that are named, each with its label."""
        labels = self._rows.labels
        if len(labels) <= MOST_LABELS:
            return dict(enumerate(labels))
        step = math.ceil(20 / self._row_height)
        # Nothing is dimmed as a repeat, since the row above has no label.
        return {row: RowLabel(labels[row].lines) for row in range(0, len(labels), step)}

    def _row_axis(self, labels: Mapping[int, RowLabel]) -> dict[str, Any]:
        row_count = len(self._rows.labels)
        edge = max(0.5, LINE_HEIGHT / 2 / self._row_height)  # in rows: the outermost labels need their room
        return axis(
            tickvals=list(labels),
            ticktext=[_tick_text(label) for label in labels.values()],
            tickfont=MONO,
            ticklabelstandoff=8,
            range=[row_count - 1 + edge, -edge],
            showgrid=row_count > MOST_ROWS,
            gridcolor=GRID,
            fixedrange=True,
        )

    @property
    def _panel_share(self) -> float:
        """The share of the area's width that each panel has."""
        count = len(self._panels.names)
        return (1 - PANEL_GAP * (count - 1)) / count

    def _panel_start(self, panel: int) -> float:
        return panel * (self._panel_share + PANEL_GAP)

    def _panel_axes(self, scale: Scale, area_width: float) -> dict[str, Any]:
        """Return the horizontal axis of each panel, under its name in plotly's layout."""
        count, share = len(self._panels.names), self._panel_share
        gap = PANEL_GAP * area_width if count > 1 else math.inf
        axes = {}
        for panel in range(count):
            start = self._panel_start(panel)
            axes[f"xaxis{_axis_number(panel)}"] = scale.axis(
                share * area_width, gap, domain=[start, min(1, start + share)], fixedrange=True
            )
        return axes

    def _heads(self) -> list[dict[str, Any]]:
        """Return the annotations that name the panels, and the columns of the rows' labels."""
        heads = []
        for panel, name in enumerate(self._panels.names):
            if name:
                middle = self._panel_start(panel) + self._panel_share / 2
                heads.append(_note_above(f"<b>{escape(name)}</b>", middle, xanchor="center", yshift=2))
        if self._rows.heading:
            heading = f"<b>{_preformatted(self._rows.heading)}</b>"
            heads.append(_note_above(heading, 0, xanchor="right", xshift=-7, align="left", font=MONO))
        return heads

    def _shapes(self, scale: Scale, line_at: float | None, shade_beyond: str) -> list[Shape]:
        """Return all that is drawn behind the points, in each panel."""
        shapes = []
        for panel in range(len(self._panels.names)):
            panel_axis = f"x{_axis_number(panel)}"
            shapes += self._stripes_and_rules(panel_axis)
            upright = {"xref": panel_axis, "yref": "paper", "y0": 0, "y1": 1, "x0": line_at}
            if shade_beyond:
                shapes.append({"type": "rect", **upright, "x1": scale.end, "fillcolor": shade_beyond})
            if line_at is not None:
                dashed = {"color": INK, "dash": "4px,3px", "width": 1.2}
                shapes.append({"type": "line", **upright, "x1": line_at, "line": dashed})
        return [{"layer": "below", "line": {"width": 0}, **shape} for shape in shapes]

    def _stripes_and_rules(self, panel_axis: str) -> list[Shape]:
        """Return a stripe behind every other row, and a rule wherever the first setting changes."""
        labels = self._rows.labels
        if len(labels) > MOST_ROWS:
            return []
        across = {"xref": f"{panel_axis} domain", "x0": 0, "x1": 1}
        shapes: list[Shape] = [
            {"type": "rect", **across, "y0": row - 0.5, "y1": row + 0.5, "fillcolor": _SHADE}
            for row in range(0, len(labels), 2)
        ]
        starts = [row for row, label in enumerate(labels) if not label.repeated]
        if len(starts) < len(labels):
            rule = {"color": "rgba(128,136,148,.5)", "width": 1}
            for row in starts[1:]:
                shapes.append({"type": "line", **across, "y0": row - 0.5, "y1": row - 0.5, "line": rule})
        return shapes


def _heights_in_lanes(lanes: Sequence[tuple[int, int, int]], lanes_in_a_row: int) -> list[float]:
    """Return the y of each place, from its panel, row and colour. Places that share a lane spread over it."""
    sharing = Counter(lanes)
    placed: Counter[tuple[int, int, int]] = Counter()
    heights = []
    for lane in lanes:
        _, row, colour = lane
        within_lane = (placed[lane] + 0.5) / sharing[lane]
        heights.append(round(row + 0.8 * ((colour + within_lane) / lanes_in_a_row - 0.5), 3))
        placed[lane] += 1
    return heights


def _thinned(points: list[CasePoint], total: int) -> list[CasePoint]:
    """Return the points, or only the extremes of each stretch if the plot's `total` of points is too many."""
    step = math.ceil(2 * total / MOST_POINTS)
    if step <= 2:
        return points
    extremes = []
    for start in range(0, len(points), step):
        stretch = points[start : start + step]
        extremes += [min(stretch, key=lambda point: point[1]), max(stretch, key=lambda point: point[1])]
    return extremes


def _axis_number(panel: int) -> str:
    """Return the end of the name of a panel's axis. plotly calls them x, x2, x3."""
    return str(panel + 1) if panel else ""


def _preformatted(lines: Sequence[str]) -> str:
    """Return lines as a label that keeps its spaces."""
    return "<br>".join(escape(line).replace(" ", "\u00a0") for line in lines)


def _tick_text(label: RowLabel) -> str:
    """Return a row's label, in which what repeats the row above is dimmed."""
    if not label.repeated:
        return _preformatted(label.lines)
    repeated, rest = label.lines[0][: label.repeated], label.lines[0][label.repeated :]
    return f'<span style="fill-opacity:.6">{_preformatted([repeated])}</span>{_preformatted([rest])}'


def _note_above(text: str, x: float, **more: Any) -> dict[str, Any]:
    above = {"xref": "paper", "yref": "paper", "y": 1, "yanchor": "bottom", "showarrow": False}
    return {"text": text, "x": x, **above, **more}


def _legend_lines(traces: Sequence[Trace], width: int) -> int:
    """Return how many lines the legend takes in a figure of this width."""
    entries = sum(52 + LETTER * len(trace["name"]) for trace in traces if trace.get("showlegend", True))
    return math.ceil(entries / (width - 60))


def _legend(top: float) -> dict[str, Any]:
    """Return a legend that starts at the left edge and ignores clicks. `top` is a share of the height."""
    return {
        "orientation": "h",
        "xref": "container",
        "x": 0,
        "xanchor": "left",
        "yref": "container",
        "y": top,
        "yanchor": "top",
        "itemclick": False,
        "itemdoubleclick": False,
        "tracegroupgap": 0,
        "traceorder": "normal",
    }
