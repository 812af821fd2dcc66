"""The last picture that a run has drawn, from the files that it wrote or from its replies."""

from __future__ import annotations

import base64
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rocmlab.investigation.serving.exchange import Exchange, json_texts

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".ppm")
THUMBNAIL = (384, 384)
BLACK = 1  # of 255: the most that a lossy format makes of black
MOST_TRIED = 5  # files or replies that turn out to be no picture
MOST_IN_FOLDER = 10_000  # paths that are looked at in one new folder
_IN_BASE64 = re.compile(r"(?:data:image/\w+;base64,)?((?:iVBORw0KGgo|/9j/|UklGR)[\w+/=]+)")


@dataclass(frozen=True)
class Picture:
    """A picture that a program drew. The thumbnail has none of its metadata, which may hold the prompt."""

    png: bytes = field(repr=False)
    size: tuple[int, int]  # of the original
    is_black: bool


def _picture_in(source: Path | io.BytesIO) -> Picture | None:
    from PIL import Image

    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError), Image.open(source) as file:
        image = file.convert("RGBA")
        size, png = image.size, io.BytesIO()
        *colours, opacity = (band.histogram() for band in image.split())
        is_dark = not any(any(counts[BLACK + 1 :]) for counts in colours)
        is_black = is_dark and sum(map(bool, opacity)) == 1  # a drawing may lie in the opacity alone
        image.thumbnail(THUMBNAIL)
        image.info.clear()
        image.save(png, "PNG")
        if min(size) > 1:  # a single dot is a placeholder
            return Picture(png.getvalue(), size, is_black)
    return None


def pictures_in_reply(exchange: Exchange) -> Iterator[io.BytesIO]:
    """Yield the encoded pictures that a whole reply is, or holds in its JSON, the last first."""
    reply = exchange.reply
    kind = b"".join(reply.headers(b"content-type"))
    if reply.is_whole and (kind.startswith(b"image/") or reply.body.startswith(b"\x89PNG")):
        yield io.BytesIO(reply.content)
    elif reply.is_whole and (b"json" in kind or b"event-stream" in kind):
        for text in reversed(json_texts(reply.content).values()):
            if match := _IN_BASE64.fullmatch(text):
                with suppress(ValueError):
                    yield io.BytesIO(base64.b64decode(match[1]))


def _with_contents(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each path, and what is in it: the undo log names a new folder, and none of its files."""
    for path in paths:
        yield path
        with suppress(OSError):
            yield from itertools.islice(path.rglob("*"), MOST_IN_FOLDER)


def _newest_first(paths: Iterable[Path], since: float) -> list[Path]:
    times = {}
    for path in _with_contents(paths):
        with suppress(OSError):
            if path.suffix.lower() in SUFFIXES and (written := path.stat().st_mtime) >= since:
                times[path] = written
    return sorted(times, key=times.__getitem__, reverse=True)


def last_picture(written: Iterable[Path], exchanges: Iterable[Exchange], since: float) -> Picture | None:
    """Return the newest picture among the files that a run wrote, or else the last in its replies.

    Only what is newer than `since`, by `time.time`, counts: an earlier one was uploaded, or is a logo.
    """
    replies = sorted((reply for reply in exchanges if reply.start >= since), key=lambda reply: -reply.end)
    in_replies = (source for reply in replies for source in pictures_in_reply(reply))
    sources: Iterator[Path | io.BytesIO] = itertools.chain(_newest_first(written, since), in_replies)
    for source in itertools.islice(sources, MOST_TRIED):
        if picture := _picture_in(source):
            return picture
    return None
