"""A program that follows a release's user docs works now, and a stored case gets the inputs that it had.

Never regenerate `inputs.json` or a file of `frozen/`; a new release adds one.
"""

import json
from pathlib import Path

import pytest

from tests.released import inputs, surface

FROZEN = Path(__file__).with_name("frozen")
RELEASES = {path.stem: json.loads(path.read_bytes()) for path in sorted(FROZEN.glob("*.json"))}
INPUT_DIGESTS = json.loads(Path(__file__).with_name("inputs.json").read_bytes())


@pytest.mark.quick
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("part", ["functions", "attributes", "flags", "notebooks"])
def test_no_released_name_is_gone(release, part):
    now = getattr(surface, part)()
    if part == "functions":  # a required parameter may gain a default
        now = {
            name: [*words, *(word.partition("=")[0] for word in words if "(" not in word)]
            for name, words in now.items()
        }
    gone = {owner: set(names) - set(now.get(owner, ())) for owner, names in RELEASES[release][part].items()}
    assert {owner: names for owner, names in gone.items() if names or owner not in now} == {}


@pytest.mark.quick
@pytest.mark.parametrize("release", RELEASES)
def test_released_calls_still_bind(release):
    for name, now in surface.functions().items():
        then = RELEASES[release]["functions"].get(name, now)
        positional = [word for word in then if "(keyword)" not in word and "**" not in word]
        assert len(now) >= len(positional)
        assert all(old in (new, new.partition("=")[0]) for old, new in zip(positional, now))
        assert all("=" in word or "*" in word for word in now if word not in then)


@pytest.mark.parametrize("name", inputs.SWEEPS)
def test_a_seed_draws_the_released_inputs(pool, name):
    assert inputs.digest(pool, name) == INPUT_DIGESTS[name]
