"""HTML from a saved notebook, which may be a stranger's: it can show things, and do nothing."""

from __future__ import annotations

import re

import nh3
from bs4 import BeautifulSoup
from markupsafe import Markup

from rocmlab.views.view import LAB_ONLY, code

_ALLOWED_STYLES = """
    color background-color font-weight font-style font-family text-align text-decoration vertical-align
    white-space width min-width max-width height max-height user-select
"""
_ALLOWED_ATTRIBUTES = {
    "*": {"class", "style", "title", "role"},
    "a": {"href", "download"},
    "details": {"open"},
    "div": {"data-figure", "data-shell", "data-verdict"},
    "img": {"src", "alt", "width", "height"},
    "ol": {"start"},
    "td": {"colspan", "rowspan"},
    "th": {"colspan", "rowspan", "scope"},
    **{f"h{level}": {"id"} for level in range(1, 7)},
}
_ID_PREFIX = "nb-"  # so that a heading cannot take the id of something of the page's
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)


def safe_html(html: str, prose: bool = False) -> Markup:
    """Return the HTML without scripts, style sheets, dead links and what is only for the lab.

    The result is empty if nothing is left to see. In `prose`, each block of code gets a Copy button.
    """
    sanitized = nh3.clean(
        html,
        tags=nh3.ALLOWED_TAGS | {"section", "tfoot"},
        clean_content_tags={"script", "style", "iframe", "svg", "select", "textarea", "button", "title"},
        attributes=_ALLOWED_ATTRIBUTES,
        attribute_filter=_safe_attribute,
        url_schemes={"http", "https", "mailto", "data"},
        filter_style_properties=set(_ALLOWED_STYLES.split()),
    )
    tree = BeautifulSoup(sanitized, "html.parser")
    for element in tree.find_all(class_=[LAB_ONLY, "anchor-link"]):
        element.extract()
    _renew_code_boxes(tree)
    if prose:
        _box_fenced_code(tree)
    _remove_dead_references(tree)
    shows_something = tree.get_text().strip() or tree.find("img") or tree.find(class_="rl-plot")
    return Markup(tree.decode() if shows_something else "")


def _safe_attribute(tag: str, name: str, value: str) -> str | None:
    """Return the value that an allowed attribute gets, or None to remove the attribute."""
    if name == "id":
        return _ID_PREFIX + value
    if name == "src":
        return value if value.startswith("data:image/") else None
    if name == "href":
        if re.match(r"#.", value):
            return f"#{_ID_PREFIX}{value[1:]}"
        # A link to a file, such as another notebook, leads nowhere once the page is sent. A data: link could
        # carry anything past the redaction.
        return value if _WEB_ADDRESS.match(value) else None
    return value


def _renew_code_boxes(tree: BeautifulSoup) -> None:
    """Replace each of rocmlab's boxes of code, whose buttons have lost their handlers, with a new one.

    The new buttons copy exactly what can be seen.
    """
    for box in tree.find_all(class_="rl-code"):
        if box.pre:
            link = box.find("a", download=True)
            fresh = code(box.pre.get_text(), str(link["download"]) if link else "")
            box.replace_with(BeautifulSoup(fresh, "html.parser"))


def _box_fenced_code(tree: BeautifulSoup) -> None:
    for fenced in tree.select("div.highlight > pre, pre:has(> code)"):
        fenced.replace_with(BeautifulSoup(code(fenced.get_text().strip("\n")), "html.parser"))


def _remove_dead_references(tree: BeautifulSoup) -> None:
    """Turn links and images that have lost their address into text."""
    for link in tree.find_all("a", href=False):
        link.unwrap()
    for image in tree.find_all("img", src=False):
        image.replace_with(f"[{image.get('alt') or 'an image'}: not saved in the notebook]")
