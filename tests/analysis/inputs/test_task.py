"""A probe's folds keep what belongs together."""

import numpy as np
import pytest

from analysis.inputs.sources import AtPosition
from analysis.inputs.task import make_task
from analysis.stats.methods import LOGISTIC
from store import InputError
from tests import planted


def test_items_that_share_a_text_share_a_fold():
    texts = [f"Text {n}" for n in range(30)] * 2
    cube = planted.cube(np.ones((60, 1, 2)), item_id=np.arange(60), label=[0, 1] * 30, text=texts)
    folds = make_task(cube, AtPosition("last"), label="label", method=LOGISTIC, seed=0).folds
    assert (folds[:30] == folds[30:]).all()
    alike = cube.assign_coords(text=("prompt", ["Yes", "No"] * 30))
    with pytest.raises(InputError, match="share their texts"):
        make_task(alike, AtPosition("last"), label="label", method=LOGISTIC, seed=0)
