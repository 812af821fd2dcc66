"""What holds for any document, whichever outcome it is of."""

import typing

import pytest
from markupsafe import Markup

from rocmlab.views.as_html import to_html, to_parts
from rocmlab.views.as_markdown import to_markdown
from rocmlab.views.as_text import to_text
from rocmlab.views.blocks import (
    Badge,
    Banner,
    Block,
    Bullets,
    ByFormat,
    Card,
    CodeBox,
    Column,
    Definitions,
    Folded,
    Heading,
    Link,
    Log,
    NewOutput,
    Only,
    Paragraph,
    Pictures,
    RawHtml,
    Section,
    Stack,
    Table,
    aside,
    in_html,
    in_markdown,
    in_text,
    monospace,
    prose,
    strong,
)

pytestmark = pytest.mark.quick

RENDERERS = (to_html, to_text, to_markdown)


def blocks_that_hold(text):
    line = Paragraph(text)
    return [
        Banner(text, "bad", [text], [text]),
        Heading(text),
        Paragraph((text, strong(text), aside(text, tooltip=text), monospace(text), prose(text), Badge(text))),
        Bullets([text, Stack([line])]),
        Definitions([(text, text)]),
        Table([text], [[text], [Link(text, text)]]),
        CodeBox(text, file_name=text, paste_into=text),
        Log(text),
        Stack([line]),
        Section(text, [line]),
        Folded(text, [line], in_text=True),
        Card(text, [line]),
    ]


@pytest.mark.parametrize("render", RENDERERS)
def test_every_renderer_shows_every_block(render):
    blocks = blocks_that_hold("marker")
    textless = {dict[str, typing.Any], Pictures, RawHtml, NewOutput, Only}
    assert set(map(type, blocks)) == set(typing.get_args(Block)) - textless
    assert [block for block in blocks if "marker" not in render([block])] == []


def test_a_strangers_text_drives_neither_a_browser_nor_a_terminal():
    blocks = blocks_that_hold('"><script>\x1b[2J')
    assert "<script>" not in to_html(blocks)
    assert "\x1b" not in to_text(blocks) + to_markdown(blocks)


@pytest.mark.parametrize("render", RENDERERS)
def test_an_empty_block_shows_nothing_nor_does_its_title(render):
    empty = [Heading(""), Paragraph(""), Bullets([]), Definitions([]), Table(["a"], []), CodeBox(""), Log("")]
    assert (
        render([Section("Title", empty), Folded("Title", empty, in_text=True), Stack(empty, css="x")]) == ""
    )


def test_each_format_gets_only_what_is_meant_for_it():
    blocks = [
        *(in_html(Paragraph("H")), in_text(Paragraph("T")), in_markdown(Paragraph("M"))),
        Paragraph(ByFormat(html="h", text="t", markdown="m")),
    ]
    assert [render(blocks).split() for render in RENDERERS] == [
        ["<p>H</p>", "<p>h</p>"],
        ["T", "t"],
        ["M", "m"],
    ]
    assert to_text([Only(("html",), lambda: pytest.fail("it was built for nothing"))]) == ""


def test_a_figure_is_an_output_of_its_own():
    figure = {"data": []}
    blocks = [
        Paragraph("a"),
        Stack([RawHtml(Markup("<hr>")), figure]),
        Paragraph("b"),
        NewOutput(),
        Paragraph("c"),
    ]
    assert to_parts(blocks) == ("<p>a</p>\n<hr>", figure, "<p>b</p>", "<p>c</p>")


def test_text_keeps_what_is_to_be_copied_as_it_is():
    snippet, command = "if µ:\n    pass", "`python  a–b.py --out 'c d'`"
    blocks = [Paragraph(f"3 µs in /x/a–b. Run {command}"), CodeBox(snippet, language="python")]
    text = to_text([Section("Fix", blocks)], width=24)
    assert "3 us in /x/a–b." in text and command in text and text.endswith(f"\n\n{snippet}")


def test_text_ends_with_a_banner_that_asks_for_it():
    banner = Banner("Headline.", remarks=["Remark."], machines=["Machine"], text_layout="last")
    table = Table(["case", Column("time", figures=True)], [[Link("a", "https://a.example"), "1 µs"]])
    assert [line.split() for line in to_text([banner, table]).splitlines()] == [
        *(["Machine"], [], ["case", "time"], ["----", "----", "-" * 17]),
        *(["a", "1", "us", "https://a.example"], [], ["Headline."], ["Remark."]),
    ]


def test_markdown_hides_a_secret_before_it_cuts_a_log():
    log = Log("SECRET" * 100, most_characters=20)
    assert "S" not in to_markdown([log], hide=lambda text: text.replace("SECRET", "x"))
