"""HTML from a saved notebook, which may be a stranger's: it can show things, and do nothing."""

from __future__ import annotations

import re

import nh3
from bs4 import BeautifulSoup
from markupsafe import Markup

from rocmlab.views.view import code

_STYLES = """
    color background-color font-weight font-style font-family text-align text-decoration vertical-align
    white-space width min-width max-width height max-height user-select
"""
_ATTRIBUTES = {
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
_OWN_ID = "nb-"  # so that a heading cannot take the name of something of the page's
_WEB = re.compile(r"https?://|mailto:", re.IGNORECASE)


def _attribute(tag: str, name: str, value: str) -> str | None:
    if name == "id":
        return _OWN_ID + value
    if name == "src":
        return value if value.startswith("data:image/") else None
    if name == "href" and re.match(r"#.", value):
        return f"#{_OWN_ID}{value[1:]}"
    # A link to a file, such as another notebook, leads nowhere once the page is sent. A data: link could
    # carry anything past the redaction.
    return None if name == "href" and not _WEB.match(value) else value


def cleaned(html: str, prose: bool = False) -> Markup:
    """Without scripts, style sheets, dead links and what is only for the lab. Empty if nothing is left.

    In `prose`, each block of code gets a Copy button.
    """
    safe = nh3.clean(
        html,
        tags=nh3.ALLOWED_TAGS | {"section", "tfoot"},
        clean_content_tags={"script", "style", "iframe", "svg", "select", "textarea", "button", "title"},
        attributes=_ATTRIBUTES,
        attribute_filter=_attribute,
        url_schemes={"http", "https", "mailto", "data"},
        filter_style_properties=set(_STYLES.split()),
    )
    tree = BeautifulSoup(safe, "html.parser")
    for element in tree.find_all(class_=["rl-lab-only", "anchor-link"]):
        element.extract()
    # Its buttons have lost their handlers. Ours replace them, and copy exactly what can be seen.
    for box in tree.find_all(class_="rl-code"):
        if box.pre:
            link = box.find("a", download=True)
            fresh = code(box.pre.get_text(), str(link["download"]) if link else "")
            box.replace_with(BeautifulSoup(fresh, "html.parser"))
    for fenced in tree.select("div.highlight > pre, pre:has(> code)") if prose else ():
        fenced.replace_with(BeautifulSoup(code(fenced.get_text().strip("\n")), "html.parser"))
    for link in tree.find_all("a", href=False):
        link.unwrap()
    for image in tree.find_all("img", src=False):
        image.replace_with(f"[{image.get('alt') or 'an image'}: not saved in the notebook]")
    shows = tree.get_text().strip() or tree.find("img") or tree.find(class_="rl-plot")
    return Markup(tree.decode() if shows else "")
