"""The grid and the plots, measured as a browser lays them out."""

from itertools import combinations

import pytest
from markupsafe import Markup

from rocmlab.views.grid import run_grid
from rocmlab.views.page import page as page_of
from rocmlab.views.page import plot_html
from tests.browser.driving import command, lab, open_notebook, open_offline, write_notebook
from tests.sweeps import BATCHNORM, NHWC, RUNS, SIX, only

TEXTS = ".gtitle, .legendtext, .annotation-text, [class$=tick] > text"
MEASURE = """(root, texts) => {
  const box = (element) => element.getBoundingClientRect().toJSON();
  const all = (within, selector) => [...within.querySelectorAll(selector)];
  const grid = root.querySelector(".rl-grid");
  return {
    heading: box(grid.tHead).height,
    beyond: grid.parentElement.scrollWidth - grid.parentElement.clientWidth,
    plots: all(root, ".js-plotly-plot").map((plot) => ({
      box: box(plot.querySelector(".main-svg")),
      panels: all(plot, ".nsewdrag").map((panel) => box(panel).width),
      rows: all(plot, ".ytick > text").map((row) => row.textContent),
      texts: all(plot, texts).map((text) => [text.textContent, box(text)]),
    })),
  };
}"""


def overlap(a, b):
    return all(
        min(a[end], b[end]) > max(a[start], b[start]) for start, end in (("x", "right"), ("y", "bottom"))
    )


def inside(inner, outer):
    starts = all(inner[side] >= outer[side] for side in ("x", "y"))
    return starts and all(inner[side] <= outer[side] for side in ("right", "bottom"))


def measured(root):
    """Return the measures of a grid and its plots, after checking all that holds for every run."""
    seen = root.evaluate(MEASURE, TEXTS)
    assert seen["heading"] <= 40  # two lines
    assert seen["beyond"] == 0
    assert seen["plots"]
    for plot in seen["plots"]:
        assert sum(plot["panels"]) >= 270
        assert min(plot["panels"]) >= 90
        assert len(set(plot["rows"])) == len(plot["rows"]) > 0
        texts = plot["texts"]
        assert [text for text, box in texts if not inside(box, plot["box"])] == []
        pairs = combinations(texts, 2)
        assert [(first[0], second[0]) for first, second in pairs if overlap(first[1], second[1])] == []
    return seen


def test_both_variables_read_in_a_small_and_a_large_window(browser, tmp_path):
    env = f"{{{BATCHNORM!r}: [None, 0, 1], {NHWC!r}: [None, 0, 1]}}"
    source = f"import rocmlab\nrocmlab.explore('batchnorm', shape='2x3x4x4', env={env}, **{SIX})"
    path = write_notebook(tmp_path, "plots", source)
    with lab(tmp_path) as address:
        page = open_notebook(browser, address, path, width=1100)
        command(page, "notebook:run-all-cells")
        board = page.locator(".rl-board:has(.rl-grid)")
        for width in 1100, 1920:
            page.set_viewport_size({"width": width, "height": 1400})
            page.wait_for_function(
                """(least) => {
                  const plots = [...document.querySelectorAll(".rl-board .js-plotly-plot")];
                  const drawn = (plot) => plot.querySelectorAll(".scatterlayer .point").length == 54;
                  const fits = (plot) => plot.layout.width == plot.clientWidth && plot.clientWidth > least;
                  return plots.length == 2 && plots.every((plot) => drawn(plot) && fits(plot));
                }""",
                arg=width / 2,
            )
            for plot in measured(board)["plots"]:
                assert min(plot["panels"]) >= 140
                values = ("unset", "0", "1")
                assert [row.split() for row in plot["rows"]] == [[a, b] for a in values for b in values]
                words = {text for text, _ in plot["texts"]}
                assert words >= {"float32", "float16", "bfloat16", "contiguous", "channels_last"}
        assert f"NHWC_BATCHNORM is {BATCHNORM}" in board.inner_text()


def opened(browser, path, sections):
    """One page for all, since loading plotly.js takes longer than any plot."""
    section = Markup('<section title="{}">{}</section>')
    body = Markup().join(
        section.format(name, Markup().join(p if isinstance(p, Markup) else plot_html(p) for p in parts))
        for name, parts in sections.items()
    )
    path.write_text(page_of("runs", body), encoding="utf-8")
    # The page's margins leave it as much as a notebook has in a window of 1100 pixels.
    page, trouble = open_offline(browser, path, viewport={"width": 700, "height": 900})
    page.wait_for_function("[...document.querySelectorAll('.rl-plot')].every((plot) => plot._fullLayout)")
    assert trouble == []
    return page


@pytest.fixture(scope="module")
def export(browser, tmp_path_factory):
    sections = {name: make().view().parts[:-1] for name, make in RUNS.items()}
    page = opened(browser, tmp_path_factory.mktemp("export") / "page.html", sections)
    yield page
    page.context.close()


@pytest.mark.parametrize("name", RUNS)
def test_an_export_reads_whatever_the_run(export, name):
    measured(export.locator(f'section[title="{name}"]'))


def test_no_cell_moves_as_results_arrive(browser, tmp_path):
    run = RUNS["54 cases"]()
    grids = {len(kept): [run_grid(only(run, kept))] for kept in ([], [40, 3], range(54))}
    page = opened(browser, tmp_path / "page.html", grids)
    none, two, every = page.locator(".rl-grid").evaluate_all(
        """(grids) => grids.map((grid) => [...grid.querySelectorAll(".rl-cell")].map((cell) => {
          const { x, y, width, height } = cell.getBoundingClientRect();
          return [x, y - grid.getBoundingClientRect().y, width, height].map(Math.round);
        }))"""
    )
    assert len(none) == 54
    assert none == two == every
