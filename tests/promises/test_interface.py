"""A program that was written against a release still finds everything that it could use.

`tests/promises/interface` says what is listed, and how a release is recorded. If this test fails,
change the code, and never the record.
"""

import json

import pytest

from tests.paths import ROOT
from tests.promises.interface import PARTS


def breaks(recorded, found):
    """List what is gone and what is newly required. Anything else may be added."""
    broken = []
    for subject, facts in recorded.items():
        if subject not in found:
            broken.append(f"{subject} is gone")
            continue
        then, now = set(facts), set(found[subject])
        required = {fact for fact in then | now if fact.startswith("requires ")}
        broken += [f"{subject}: no longer true: {fact}" for fact in sorted(then - now - required)]
        broken += [f"{subject}: newly {fact}" for fact in sorted(required - then)]
    return broken


@pytest.mark.parametrize("part", PARTS)
def test_everything_that_a_release_offered_is_still_there(part, stored_model):
    records = sorted(ROOT.glob(f"tests/stored/*/{part}.json"))
    assert ROOT / f"tests/stored/2a6ec90/{part}.json" in records
    found = PARTS[part](stored_model)
    broken = [
        f"{record.parent.name}: {line}"
        for record in records
        for line in breaks(json.loads(record.read_text()), found)
    ]
    assert not broken, "\n".join(broken)


def test_a_loss_or_a_new_requirement_is_a_break_and_an_addition_is_not():
    recorded = {"f": ["takes a by keyword", "requires a"]}
    wider = {"f": ["takes a by keyword", "a defaults to 1", "takes b by keyword"], "g": []}
    assert breaks(recorded, wider) == []
    assert breaks(recorded, {}) == ["f is gone"]
    assert breaks(recorded, {"f": ["requires b"]}) == [
        "f: no longer true: takes a by keyword",
        "f: newly requires b",
    ]
