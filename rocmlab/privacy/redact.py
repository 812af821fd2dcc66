"""Removing names, home folders, serial numbers and secrets from what is about to be shared."""

from __future__ import annotations

import getpass
import html
import json
import os
import platform
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from markupsafe import Markup, escape

from rocmlab.privacy.arguments import SHORTEST, private_values, with_values_hidden
from rocmlab.privacy.patterns import HOMES, IDENTITIES, NOBODY, SECRET, SECRETS, SOFTWARE, is_ordinary

# Plain words, not <user>: they stay harmless in a script, a shell, HTML and Markdown.
HOME = "~"
STAND_INS = {"user": "USER", "folder": "USER", "host": "HOST"}
SHORTEST_SECRET = 8  # a shorter value, sought everywhere, would be found in ordinary text
LONGEST_KNOWN = 256

_PIECE = re.compile(r"[^\W_]+")
# The tail of an escape, a colour code or a URL's slash, which runs into the word after it.
_GLUED = re.compile(r"(?<=\\)[nt]|(?<=[\[;])\d{1,3}m|(?<=%)(?:2F|5C)")
_MARKUP = re.compile(
    r"(?P<code><(?P<element>style|script)\b.*?(?:</(?P=element)\s*>|\Z))"
    r"|(?P<tag></?[A-Za-z](?:[^<>\"']|\"[^\"]*(?:\"|\Z)|'[^']*(?:'|\Z))*>?)|[^<]+",
    re.DOTALL | re.IGNORECASE,
)
_ATTRIBUTE = re.compile(r"""(?<![\w:-])([\w:-]+)(\s*=\s*)(?:"([^"]*)"|'([^']*)'|([^\s"'>]+))""")
# Attributes, and keys of a plot, whose values are keywords or encoded bytes.
_STRUCTURE = frozenset(
    "class style role onclick type mode symbol color family dash bdata dtype".split()  # noqa: SIM905
)


def _group(match: re.Match[str], replacements: Mapping[str, str]) -> str:
    """The match, with some of its named groups replaced."""
    text, at = "", match.start()
    for name in sorted(replacements, key=match.start):
        text += match.string[at : match.start(name)] + replacements[name]
        at = match.end(name)
    return text + match.string[at : match.end()]


def _named(match: re.Match[str]) -> dict[str, str]:
    found = {kind: name for kind, name in match.groupdict().items() if not NOBODY.fullmatch(name)}
    return {kind: name for kind, name in found.items() if kind != "folder" or not is_ordinary(name)}


def _spellings(name: str) -> set[str]:
    """A name as it is, and as a repr, JSON or a URL writes it. It may be given in any of these."""
    plain = unquote(re.sub(r"\\+", r"\\", name))
    with suppress(UnicodeError):
        plain = plain.encode("ascii").decode("unicode_escape") if "\\" in plain else plain
        plain = plain.encode("latin-1").decode()  # if the escapes were of UTF-8's bytes
    data = plain.encode(errors="replace")
    escaped = (ascii(plain)[1:-1], json.dumps(plain)[1:-1], repr(data)[2:-1])
    return {name, plain, quote(data), *escaped, *(form.replace("\\", "\\\\") for form in escaped)}


def _through_entities(change: Callable[[str], str], markup: str) -> str:
    plain = html.unescape(markup)
    changed = change(plain)
    return markup if changed == plain else str(escape(changed))


def _argument_patterns(command_lines: Iterable[Sequence[str]]) -> list[tuple[re.Pattern[str], str]]:
    """Return what finds each private argument, and what replaces it.

    Whole lines come first, then long values.
    """
    lines: dict[str, str] = {}
    values: set[str] = set()
    for words in command_lines:
        private = private_values(words)
        values.update(private)
        lines[shlex.join(words)] = shlex.join(with_values_hidden(words, private))
    patterns = [(re.escape(line), hidden) for line, hidden in lines.items() if line != hidden and " " in line]
    for value in sorted(values, key=len, reverse=True):
        forms = {
            *_spellings(value),
            repr(value)[1:-1],
            " ".join(value.split()),
            shlex.quote(value).strip("'"),
        }
        forms |= {value.replace('"', '""'), value.replace("'", "''")}  # as Windows' shells quote it
        either = "|".join(map(re.escape, sorted(filter(None, forms), key=len, reverse=True)))
        # A short value or a plain word is also ordinary text, so it is hidden only where a value stands.
        is_plain = len(value) < SHORTEST or (
            value.isalpha() and value.islower() and len(value) < SHORTEST_SECRET
        )
        before = r"""(?:(?<=['"=])|(?<=: )|(?<=\.py ))""" if is_plain else r"(?<![^\W_])"
        patterns.append((rf"{before}(?:{either})(?![^\W_])", SECRET))
    return [(re.compile(pattern), replacement) for pattern, replacement in patterns]


class Redactor:
    """Takes names and secrets out of the plain text that it is called on.

    It knows this machine's names, and those that the sample `texts` reveal. It also hides the values on a
    program's `command_lines`, but for those that are plainly harmless.
    """

    def __init__(self, *texts: str, command_lines: Iterable[Sequence[str]] = ()) -> None:
        self._arguments = _argument_patterns(command_lines)
        self._known: dict[str, str] = {}
        # Looked up by first word: one pattern of all names would slow down with each host of a cluster.
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)
        self._home: re.Pattern[str] | None = None
        samples = [html.unescape(text) if isinstance(text, Markup) else text for text in texts]
        named = (" ".join(found) for text in samples for found in SOFTWARE.findall(text))
        self._software = {word.partition("=")[0] for words in named for word in words.lower().split()}
        self._learn_this_machine()
        for text in samples:
            self._learn_from(text)

    def _learn(self, name: str, stand_in: str) -> None:
        name = name.strip("._-\\%").lower()
        first = _PIECE.match(name)
        if first and len(name) <= LONGEST_KNOWN and not is_ordinary(name) and not NOBODY.fullmatch(name):
            self._known.setdefault(name, stand_in)
            self._lengths[first[0]].add(len(name))

    def _learn_name(self, kind: str, name: str) -> None:
        forms: Iterable[str] = ()  # a folder is too weak a sign to seek its name elsewhere
        if kind == "host":
            hosts = re.sub(r"[^,]*\[.*?\][^,]*", "", name).split(",")  # a range is no name
            forms = (form for host in hosts for form in (host, host.partition(".")[0]))
            forms = (form for form in forms if form.lower() not in self._software)
        elif kind == "user":
            spelt = _spellings(name.partition("@")[0])
            forms = (*spelt, *(word for form in spelt if form.istitle() for word in form.split()))
        for form in forms:
            self._learn(form, STAND_INS[kind])

    def _learn_this_machine(self) -> None:
        with suppress(OSError, KeyError, ImportError):  # a container's user may have no name
            self._learn_name("user", getpass.getuser())
        for host in (platform.node(), os.environ.get("COMPUTERNAME", ""), os.environ.get("HOSTNAME", "")):
            self._learn_name("host", host)
        with suppress(RuntimeError):
            home = Path.home()
            self._learn_from(str(home))
            folders = [re.escape(part) for part in re.split(r"[\\/]+", str(home))]
            if len(folders) > 2:  # /tmp or / as a home says nothing about anybody
                path = r"[\\/]{1,8}".join(folders)
                self._home = re.compile(
                    rf"(?:(?<![\w.\\/])|(?<=-[IL])|(?<=://)){path}(?![\w-])", re.IGNORECASE
                )

    def _learn_from(self, text: str) -> None:
        for pattern in HOMES:
            for name in {match["name"] for match in pattern.finditer(text)}:
                self._learn_name("user", name)
        for pattern in IDENTITIES:
            for kind, name in {item for match in pattern.finditer(text) for item in _named(match).items()}:
                self._learn_name(kind, name)
        # Highlighted code puts a secret and the name that gives it away in different elements.
        for pattern in SECRETS:
            for secret in {match["secret"] for match in pattern.finditer(text)}:
                if len(secret) >= SHORTEST_SECRET and re.search(r"\d", secret):
                    self._learn(secret, SECRET)

    def _without_known(self, text: str) -> str:
        kept, at = [], 0
        for piece in _PIECE.finditer(text):
            start = piece.start()
            if piece[0].lower() not in self._lengths and (glued := _GLUED.match(text, start)):
                start = glued.end()
            if start < at or (lengths := self._lengths.get(text[start : piece.end()].lower())) is None:
                continue
            for end in sorted((start + length for length in lengths), reverse=True):
                stand_in, after = self._known.get(text[start:end].lower()), text[end : end + 1]
                is_method = after == "(" and text[start - 1 : start] == "."
                if stand_in and not after.isalnum() and not is_method:
                    kept += [text[at:start], stand_in]
                    at = end
                    break
        return "".join((*kept, text[at:]))

    def __call__(self, text: str) -> str:
        text = str(text)
        for pattern, replacement in self._arguments:
            text = pattern.sub(replacement.replace("\\", "\\\\"), text)
        for pattern in SECRETS:
            text = pattern.sub(lambda match: _group(match, {"secret": SECRET}), text)
        for pattern in (*HOMES[:1], *filter(None, [self._home]), *HOMES[1:]):
            text = pattern.sub(HOME, text)
        for pattern in IDENTITIES:
            text = pattern.sub(lambda m: _group(m, {kind: STAND_INS[kind] for kind in _named(m)}), text)
        return self._without_known(text)

    def _figure(self, text: str) -> str:
        """As plain text, a plot's JSON could lose a quote, or bytes that happen to spell a name."""
        try:
            return json.dumps(self.data(json.loads(text)))
        except ValueError:
            return self(text)

    def html(self, markup: str) -> Markup:
        """Redact a fragment's text and attribute values. Style sheets and scripts are left as they are."""
        seen: dict[str, str] = {}  # a page repeats its tags and labels thousands of times

        def attribute(match: re.Match[str]) -> str:
            value = match[3] or match[4] or match[5] or ""
            if match[1].lower() in _STRUCTURE or value.startswith("data:"):
                return match[0]
            changed = _through_entities(self._figure if match[1] == "data-figure" else self, value)
            return match[0] if changed == value else f'{match[1]}{match[2]}"{changed}"'

        def part(match: re.Match[str]) -> str:
            found = match[0]
            if match["code"] or found.isspace():
                return found
            if found not in seen:
                seen[found] = (
                    _ATTRIBUTE.sub(attribute, found) if match["tag"] else _through_entities(self, found)
                )
            return seen[found]

        return Markup(_MARKUP.sub(part, str(markup)))

    def data(self, value: Any) -> Any:
        """A copy of a JSON value, such as a plot, with its strings redacted."""
        if isinstance(value, str):
            return self(value)
        if isinstance(value, Mapping):
            return {
                key if str(key).isidentifier() else self.data(key): (
                    item if key in _STRUCTURE and isinstance(item, str) else self.data(item)
                )
                for key, item in value.items()
            }
        return [self.data(item) for item in value] if isinstance(value, (list, tuple)) else value
