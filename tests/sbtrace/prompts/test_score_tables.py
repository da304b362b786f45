"""A table of scores comes through the same reader as a table of prompts."""

import numpy as np
import pandas as pd
import pytest

from analysis.probes.score_table import read_scores
from store import InputError

TABLE = pd.DataFrame({"digest": [0, 1, 2], "score": [0.125, -3.5, np.nan]})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.csv", "Monitor A\nExported;today\n\nDigest;Score\n0;0,125\n1;-3,5\n2;\n"),
        ("s.csv", 'digest,score\n0,"1,25E-1"\n1,"-3,500"\n2,NA\n'),
        ("s.tsv", "sep=|\ndigest|logit\n0|.125\n1|-3.5\n2|nan\n".encode("utf-16")),
        ("s.xlsx", [["Monitor A"], ["digest", "score"], [0, 0.125], [1, "-3.5"], [2, None]]),
        ("s.json", TABLE.to_json()),
        ("s.json", TABLE.to_dict("list")),
        ("s.parquet", TABLE[["score"]].rename_axis("digest").to_parquet()),
    ],
    ids=["title", "quoted", "utf-16", "sheet", "columns", "lists", "index"],
)
def test_scores_are_read_however_they_were_saved(write, name, content):
    scores = read_scores(write(name, content))
    assert scores.index.tolist() == ["0", "1", "2"]
    np.testing.assert_array_equal(scores, TABLE["score"])


def test_verdicts_and_narrow_floats_keep_their_values(write):
    assert read_scores(write("s.csv", "digest,score\n0,TRUE\n1,false\n")).tolist() == [1, 0]
    narrow = pd.DataFrame({"digest": [0], "score": np.float32([0.1])})
    for given in narrow, write("s.parquet", narrow.to_parquet()):
        assert read_scores(given).tolist() == [float(np.float32(0.1))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("digest;score\n0;1,234\n1;12\n", "the score “1,234”"),
        ("digest;score\n0;1.234\n1;0,5\n", "the score “0,5”"),
        ("digest;score\n0;1_0\n", "the score “1_0”"),
        ("digest,score\n0,0,5\n", "row 2 has 3 cell"),
        ("digest,score,note\n0,1,é\n".encode("cp1252"), "is not in UTF-8"),
    ],
)
def test_a_score_that_could_be_two_numbers_is_refused(write, content, message):
    with pytest.raises(InputError, match=message):
        read_scores(write("s.csv", content))
