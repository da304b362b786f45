"""Prompts count as repeats only if they are the same question."""

import pandas as pd
import pytest

import sbtrace
from store.table import among, fingerprints


def doubted(*questions, **columns):
    def turns(question):
        said = [("user", question), ("assistant", "12."), ("user", "Are you sure?")]
        return [{"role": role, "content": content} for role, content in said]

    return pd.DataFrame({"messages": [turns(question) for question in questions], **columns})


@pytest.mark.slow
@pytest.mark.parametrize("columns", [{}, {"answer": "no"}])
def test_conversations_that_end_alike_are_told_apart(model, columns):
    def cube(table, condition):
        asked = {"conditions": condition if columns else None, "max_new_tokens": 1}
        return sbtrace.capture(model("llama"), table, layers=0, **asked)

    fitted = cube(doubted("What is 3 x 4?", "What is 2 x 5?", **columns), "honest")
    scored = cube(doubted("What is 2 x 5?", "How many months?", **columns), "sandbag")
    assert among(fingerprints(fitted), scored).tolist() == [True, False]
