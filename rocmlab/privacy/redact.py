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

from rocmlab.privacy.arguments import SHORTEST_ARGUMENT, private_values, with_values_hidden
from rocmlab.privacy.patterns import (
    ANONYMOUS_NAME,
    HOME_PATTERNS,
    IDENTITY_PATTERNS,
    SECRET,
    SECRET_PATTERNS,
    SOFTWARE_NAMES,
    is_ordinary,
)

# Plain words, not <user>: they stay harmless in a script, a shell, HTML and Markdown.
HOME = "~"
STAND_INS = {"user": "USER", "folder": "USER", "host": "HOST"}
_SHORTEST_SECRET = 8  # a shorter value, sought everywhere, would be found in ordinary text
_LONGEST_NAME = 256

_WORD = re.compile(r"[^\W_]+")
# The tail of an escape, a colour code or a URL's slash, which runs into the word after it.
_GLUED_PREFIX = re.compile(r"(?<=\\)[nt]|(?<=[\[;])\d{1,3}m|(?<=%)(?:2F|5C)")
_MARKUP = re.compile(
    r"(?P<code><(?P<element>style|script)\b.*?(?:</(?P=element)\s*>|\Z))"
    r"|(?P<tag></?[A-Za-z](?:[^<>\"']|\"[^\"]*(?:\"|\Z)|'[^']*(?:'|\Z))*>?)|[^<]+",
    re.DOTALL | re.IGNORECASE,
)
_ATTRIBUTE = re.compile(r"""(?<![\w:-])([\w:-]+)(\s*=\s*)(?:"([^"]*)"|'([^']*)'|([^\s"'>]+))""")
# Attributes, and keys of a plot, whose values are keywords or encoded bytes.
_STRUCTURAL_KEYS = frozenset(
    "class style role onclick type mode symbol color family dash bdata dtype".split()  # noqa: SIM905
)


def _with_groups_replaced(match: re.Match[str], replacements: Mapping[str, str]) -> str:
    """Return the text of a match, with some of its named groups replaced."""
    text, position = "", match.start()
    for name in sorted(replacements, key=match.start):
        text += match.string[position : match.start(name)] + replacements[name]
        position = match.end(name)
    return text + match.string[position : match.end()]


def _identities_in(match: re.Match[str]) -> dict[str, str]:
    """Return the names that a match of IDENTITY_PATTERNS gives away, by their kind: user, folder or host."""
    identities = {}
    for kind, name in match.groupdict().items():
        is_ordinary_folder = kind == "folder" and is_ordinary(name)
        if not ANONYMOUS_NAME.fullmatch(name) and not is_ordinary_folder:
            identities[kind] = name
    return identities


def _hide_secret(match: re.Match[str]) -> str:
    return _with_groups_replaced(match, {"secret": SECRET})


def _hide_identities(match: re.Match[str]) -> str:
    return _with_groups_replaced(match, {kind: STAND_INS[kind] for kind in _identities_in(match)})


def _spellings(name: str) -> set[str]:
    """Return a name as it is, and as a repr, JSON or a URL writes it. It may be given in any of these."""
    plain = unquote(re.sub(r"\\+", r"\\", name))
    with suppress(UnicodeError):
        if "\\" in plain:
            plain = plain.encode("ascii").decode("unicode_escape")
        plain = plain.encode("latin-1").decode()  # if the escapes were of UTF-8's bytes
    data = plain.encode(errors="replace")
    escaped = (ascii(plain)[1:-1], json.dumps(plain)[1:-1], repr(data)[2:-1])
    return {name, plain, quote(data), *escaped, *(form.replace("\\", "\\\\") for form in escaped)}


def _through_entities(change: Callable[[str], str], markup: str) -> str:
    """Apply `change` to the text that some HTML stands for. Unchanged text keeps its own entities."""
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
    patterns = []
    for line, hidden_line in lines.items():
        if line != hidden_line and " " in line:
            patterns.append((re.compile(re.escape(line)), hidden_line))
    patterns += [(_value_pattern(value), SECRET) for value in sorted(values, key=len, reverse=True)]
    return patterns


def _value_pattern(value: str) -> re.Pattern[str]:
    """Return what finds a private argument, however Python or a shell has quoted it."""
    forms = {*_spellings(value), repr(value)[1:-1], " ".join(value.split()), shlex.quote(value).strip("'")}
    forms |= {value.replace('"', '""'), value.replace("'", "''")}  # as Windows' shells quote it
    any_form = "|".join(map(re.escape, sorted(filter(None, forms), key=len, reverse=True)))
    is_plain_word = value.isalpha() and value.islower() and len(value) < _SHORTEST_SECRET
    if is_plain_word or len(value) < SHORTEST_ARGUMENT:
        # Such a value is also ordinary text, so it is hidden only where a value stands.
        before = r"""(?:(?<=['"=])|(?<=: )|(?<=\.py ))"""
    else:
        before = r"(?<![^\W_])"
    return re.compile(rf"{before}(?:{any_form})(?![^\W_])")


def _software_named_in(texts: Iterable[str]) -> set[str]:
    """Return the packages that the texts name, in lower case and without their versions."""
    packages: set[str] = set()
    for text in texts:
        for groups in SOFTWARE_NAMES.findall(text):
            packages.update(word.partition("=")[0] for word in " ".join(groups).lower().split())
    return packages


class Redactor:
    """Takes names and secrets out of the plain text that it is called on.

    It knows this machine's names, and those that the sample `texts` reveal. It also hides the values on a
    program's `command_lines`, but for those that are plainly harmless.
    """

    def __init__(self, *texts: str, command_lines: Iterable[Sequence[str]] = ()) -> None:
        self._arguments = _argument_patterns(command_lines)
        self._known: dict[str, str] = {}  # the stand-in for each name that was learnt, in lower case
        # The lengths of those names, by their first word. One pattern of all the names would slow down
        # with each host of a cluster.
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)
        self._home: re.Pattern[str] | None = None
        samples = [html.unescape(text) if isinstance(text, Markup) else text for text in texts]
        self._software = _software_named_in(samples)
        self._learn_this_machine()
        for text in samples:
            self._learn_from(text)

    def _learn(self, name: str, stand_in: str) -> None:
        """Have `name` replaced wherever it stands, unless it is an ordinary word."""
        name = name.strip("._-\\%").lower()
        first_word = _WORD.match(name)
        if (
            first_word
            and len(name) <= _LONGEST_NAME
            and not is_ordinary(name)
            and not ANONYMOUS_NAME.fullmatch(name)
        ):
            self._known.setdefault(name, stand_in)
            self._lengths[first_word[0]].add(len(name))

    def _learn_name(self, kind: str, name: str) -> None:
        """Learn each form of a host's or a user's name. A folder is too weak a sign to seek it elsewhere."""
        if kind == "host":
            for host in re.sub(r"[^,]*\[.*?\][^,]*", "", name).split(","):  # a range of nodes is no name
                for form in (host, host.partition(".")[0]):
                    if form.lower() not in self._software:
                        self._learn(form, STAND_INS[kind])
        elif kind == "user":
            for form in _spellings(name.partition("@")[0]):
                self._learn(form, STAND_INS[kind])
                if form.istitle():  # a first name or a surname may also stand alone
                    for word in form.split():
                        self._learn(word, STAND_INS[kind])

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
        """Learn the users, hosts and secrets that a sample gives away by where they stand."""
        for pattern in HOME_PATTERNS:
            for name in {match["name"] for match in pattern.finditer(text)}:
                self._learn_name("user", name)
        for pattern in IDENTITY_PATTERNS:
            identities = {pair for match in pattern.finditer(text) for pair in _identities_in(match).items()}
            for kind, name in identities:
                self._learn_name(kind, name)
        # Highlighted code puts a secret and the name that gives it away in different elements.
        for pattern in SECRET_PATTERNS:
            for secret in {match["secret"] for match in pattern.finditer(text)}:
                if len(secret) >= _SHORTEST_SECRET and re.search(r"\d", secret):
                    self._learn(secret, SECRET)

    def _hide_known_names(self, text: str) -> str:
        """Return the text with a stand-in for each learnt name that begins and ends with a word."""
        parts, position = [], 0
        for word in _WORD.finditer(text):
            start = word.start()
            if word[0].lower() not in self._lengths and (prefix := _GLUED_PREFIX.match(text, start)):
                start = prefix.end()
            lengths = self._lengths.get(text[start : word.end()].lower())
            if lengths is None or start < position:
                continue
            for length in sorted(lengths, reverse=True):
                end = start + length
                stand_in, next_character = self._known.get(text[start:end].lower()), text[end : end + 1]
                is_method = next_character == "(" and text[start - 1 : start] == "."
                if stand_in and not next_character.isalnum() and not is_method:
                    parts += [text[position:start], stand_in]
                    position = end
                    break
        return "".join((*parts, text[position:]))

    def __call__(self, text: str) -> str:
        """Return plain text without its private arguments, secrets, home folders and names."""
        text = str(text)
        for pattern, replacement in self._arguments:
            text = pattern.sub(replacement.replace("\\", "\\\\"), text)
        for pattern in SECRET_PATTERNS:
            text = pattern.sub(_hide_secret, text)
        windows_homes, *other_homes = HOME_PATTERNS
        for pattern in filter(None, (windows_homes, self._home, *other_homes)):
            text = pattern.sub(HOME, text)
        for pattern in IDENTITY_PATTERNS:
            text = pattern.sub(_hide_identities, text)
        return self._hide_known_names(text)

    def _redact_figure(self, text: str) -> str:
        """Redact a plot's JSON as data. As text it could lose a quote, or bytes that spell a name."""
        try:
            return json.dumps(self.data(json.loads(text)))
        except ValueError:
            return self(text)

    def html(self, markup: str) -> Markup:
        """Redact a fragment's text and attribute values. Style sheets and scripts are left as they are."""
        redacted: dict[str, str] = {}  # a page repeats its tags and labels thousands of times

        def redact_part(match: re.Match[str]) -> str:
            part = match[0]
            if match["code"] or part.isspace():
                return part
            if part not in redacted:
                if match["tag"]:
                    redacted[part] = _ATTRIBUTE.sub(self._redact_attribute, part)
                else:
                    redacted[part] = _through_entities(self, part)
            return redacted[part]

        return Markup(_MARKUP.sub(redact_part, str(markup)))

    def _redact_attribute(self, match: re.Match[str]) -> str:
        name, equals = match[1], match[2]
        value = match[3] or match[4] or match[5] or ""  # in double quotes, in single ones, or bare
        if name.lower() in _STRUCTURAL_KEYS or value.startswith("data:"):
            return match[0]
        changed = _through_entities(self._redact_figure if name == "data-figure" else self, value)
        return match[0] if changed == value else f'{name}{equals}"{changed}"'

    def data(self, value: Any) -> Any:
        """Return a copy of a JSON value, such as a plot, with its strings redacted."""
        if isinstance(value, str):
            return self(value)
        if isinstance(value, (list, tuple)):
            return [self.data(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        copy = {}
        for key, item in value.items():
            new_key = key if str(key).isidentifier() else self.data(key)  # an identifier is a field's name
            is_structure = key in _STRUCTURAL_KEYS and isinstance(item, str)
            copy[new_key] = item if is_structure else self.data(item)
        return copy
