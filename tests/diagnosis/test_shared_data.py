"""The catalogue says each thing once."""

import re
from collections import Counter
from itertools import combinations

from rocmlab.diagnosis.known_failures import complete_step, expand_lists, shared_lists, shared_steps
from rocmlab.knowledge.files import tomllib
from rocmlab.model.resources import DATA

FILES = [tomllib.loads(path.read_text(encoding="utf-8")) for path in (DATA / "failures").glob("*.toml")]
RULES = [rule for known in FILES for rule in known["rules"]]
LISTS = [
    *shared_lists().values(),
    *(group for rule in RULES for group in (rule["any"], rule.get("unless", []), *rule.get("also", []))),
]


def repeated(things):
    return [thing for thing, count in Counter(things).items() if count > 1]


def test_a_name_stands_for_its_list_or_for_a_choice():
    assert expand_lists(["first", "@no-gpu"]) == ("first", *shared_lists()["no-gpu"])
    assert expand_lists(["on {@instinct|gfx1}"]) == ("on {gfx908|gfx90a|gfx942|gfx950|gfx1}",)
    assert set(expand_lists(["@bad-code"])) == {
        *shared_lists()["bad-address"],
        *shared_lists()["bad-instruction"],
    }
    assert expand_lists(["me@host"]) == ("me@host",)


def test_a_step_keeps_its_own_keys():
    assert complete_step({"use": "miopen-off", "text": "Mine."}) == {
        **shared_steps()["miopen-off"],
        "text": "Mine.",
    }


def test_no_two_lists_have_two_phrases_in_common():
    written = (sorted(text for text in group if not text.startswith("@")) for group in LISTS)
    assert repeated(pair for group in written for pair in combinations(group, 2)) == []


def test_no_long_choice_is_written_twice():
    choices = (choice for group in LISTS for text in group for choice in re.findall(r"\{.*?\}", text))
    assert repeated(choice for choice in choices if choice.count("|") >= 4) == []


def test_no_step_is_written_twice():
    steps = [step for known in FILES for step in (*known["fixes"], known["verify"], known.get("settle", {}))]
    runnable = (step for step in (*steps, *shared_steps().values()) if "commands" in step or "python" in step)
    assert repeated((step.get("text"), *step.get("commands", [])) for step in runnable) == []
