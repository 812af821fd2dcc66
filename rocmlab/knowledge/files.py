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


class DataEntry(BaseModel):
    """The base of every record in `data/`. Its fields are the file's keys, and a misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")


EntryType = TypeVar("EntryType", bound=DataEntry)


def read(path: Path, schema: type[EntryType]) -> EntryType:
    """Read a TOML file as one record of `schema`. Raise LabError, naming the first bad key, if it is not."""
    try:
        return schema.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except tomllib.TOMLDecodeError as error:
        raise LabError(f"{path.name} is not valid TOML: {error}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise LabError(f"{path.name}: {key}: {first_error['msg']}") from None


def read_folder(folder: Path, schema: type[EntryType]) -> dict[str, EntryType]:
    """Read each TOML file of a folder as one record, and return them by the file's stem."""
    entries = {path.stem: read(path, schema) for path in sorted(folder.glob("*.toml"))}
    if not entries:
        raise LabError(f"no known {folder.name} in {folder}; reinstall rocmlab")
    return entries
