"""A program that follows a release's docs still finds every name that they show.

`tests/promises/interface.py` says how a release is recorded. If this test fails, change the code,
and never the record. A name may go only with its upgrade step in CHANGELOG.md.
"""

import json
import re

import pytest

from tests.paths import ROOT
from tests.promises.interface import PARTS

# By the word that the changelog has, the subjects that have lost a name.
WITHDRAWN = {
    "overwrite": r"analysis\..*",
    "--overwrite": "sbtrace (probe|transfer|compare)",
    "--adapter": "sbtrace (lock|game)",
    "--remote": "sbtrace (lock|game)",
    "--deadline": "sbtrace (lock|game)",
    "--scheduler": "sbtrace unlock",
    "--skip-long": "sbtrace unlock",
    "checks": "sbtrace lock .*",
    "scale": r"sbtrace lock .*|store.open\('(lock|weaker)/.*|analysis.lock",
}


def lost(recorded, found):
    def is_withdrawn(subject, name):
        word = name.partition("/")[0].split()[-1]
        return word in WITHDRAWN and re.fullmatch(WITHDRAWN[word], subject)

    return [
        f"{subject}: {name}"
        for subject, names in recorded.items()
        for name in names
        if name not in found.get(subject, []) and not is_withdrawn(subject, name)
    ]


@pytest.mark.parametrize(
    "part", ["python", "flags", pytest.param("results", marks=pytest.mark.slow)]
)
def test_every_name_that_a_releases_docs_show_is_still_there(part, stored_model):
    records = sorted(ROOT.glob("tests/stored/*/interface.json"))
    assert records
    found = PARTS[part](stored_model)
    assert [
        n for record in records for n in lost(json.loads(record.read_text())[part], found)
    ] == []


def test_a_loss_is_a_break_unless_the_changelog_has_it():
    recorded = {"sbtrace probe": ["--seed", "--overwrite"], "sbtrace sweep": ["--overwrite"]}
    assert lost(recorded, {"sbtrace probe": ["--new"]}) == [
        "sbtrace probe: --seed",
        "sbtrace sweep: --overwrite",
    ]
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [word for word in WITHDRAWN if f"`{word}" not in changelog] == []
