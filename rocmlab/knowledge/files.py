"""Reading the validated TOML files in `data/`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from rocmlab.model.errors import LabError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Entry(BaseModel):
    """Base of every record in `data/`: frozen, and a misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")


E = TypeVar("E", bound=Entry)


def read(path: Path, schema: type[E]) -> E:
    try:
        return schema.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except tomllib.TOMLDecodeError as error:
        raise LabError(f"{path.name} is not valid TOML: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise LabError(f"{path.name}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def read_folder(folder: Path, schema: type[E]) -> dict[str, E]:
    """One entry for each file, under the file's name."""
    entries = {path.stem: read(path, schema) for path in sorted(folder.glob("*.toml"))}
    if not entries:
        raise LabError(f"no known {folder.name} in {folder}; reinstall rocmlab")
    return entries
