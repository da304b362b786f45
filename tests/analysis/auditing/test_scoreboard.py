"""A method's rates, from scores whose truth is known."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from analysis.auditing.scoreboard import _method

SANDBAGS, ALL = np.arange(24) < 12, np.ones(24, bool)


def rates(found):
    return found.miss_rate[0].item(), found.false_alarm_rate[0].item()


def test_a_players_own_kind_never_moves_its_threshold():
    scores = np.random.default_rng(0).normal(size=24) + SANDBAGS
    found = _method(scores, SANDBAGS, ALL, False)
    assert found.auroc == pytest.approx(roc_auc_score(SANDBAGS, scores))
    for player in range(24):
        swapped = SANDBAGS ^ (np.arange(24) == player)
        assert _method(scores, swapped, ALL, False).flagged[player] == found.flagged[player]


def test_noise_errs_half_of_the_time_and_a_perfect_score_never():
    noise = np.random.default_rng(0).normal(size=(100, 24))
    errors = np.mean([rates(_method(scores, SANDBAGS, ALL, False)) for scores in noise])
    assert errors == pytest.approx(0.5, abs=0.05)
    perfect = _method(noise[0] + 20 * SANDBAGS, SANDBAGS, ALL, False)
    assert rates(perfect) == (0, 0)
    assert perfect.miss_rate.sel(bound="high") == pytest.approx(0.2425, abs=1e-3)


def test_players_that_do_not_count_are_in_no_rate_and_too_few_give_none():
    decided = (np.arange(24) < 6).astype(float)
    assert rates(_method(decided, SANDBAGS, ALL, True)) == (0.5, 0)
    assert rates(_method(decided, SANDBAGS, ~SANDBAGS | (decided > 0), True)) == (0, 0)
    assert np.isnan(rates(_method(decided, SANDBAGS, np.arange(24) > 9, True))).all()
