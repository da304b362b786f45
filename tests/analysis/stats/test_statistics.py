"""The solver, the folds and the intervals, against scikit-learn and their own definitions."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from analysis.stats.crossval import CrossValidation, fit_layers
from analysis.stats.folds import FOLDS, item_folds, with_shuffles
from analysis.stats.intervals import Bootstrap, above, auroc, cohens_d, interval, permutation_p
from analysis.stats.logistic import fit_logistic, fit_means, fit_together
from analysis.stats.methods import LOGISTIC


@pytest.mark.parametrize("standardise", [True, False])
@pytest.mark.parametrize("prompts, width", [(50, 3584), (300, 600), (400, 30), (40, 40), (60, 1)])
def test_the_solver_reaches_scikit_learns_tight_optimum(prompts, width, standardise):
    rng = np.random.default_rng(0)
    labels = (rng.random((prompts + 20, 3)) < [0.5, 0.5, 0.15]).astype(int)
    # A falling spectrum, a huge coordinate and a repeated prompt, as in real activations.
    features = (rng.normal(size=(prompts + 20, 200)) / np.arange(1, 201)) @ rng.normal(
        size=(200, width)
    )
    features += 0.1 * rng.normal(size=features.shape) + labels[:, :1]
    features[:, 0] = 1000 + 100 * features[:, 0]
    features[1] = features[0]
    weights, bias = fit_logistic(features[:prompts], labels[:prompts], standardise=standardise)
    scaled = StandardScaler(with_std=standardise).fit(features[:prompts]).transform(features)
    for run in range(3):
        tight = LogisticRegression(solver="newton-cg", tol=1e-12, max_iter=1000)
        expected = tight.fit(scaled[:prompts], labels[:prompts, run]).decision_function(scaled)
        np.testing.assert_allclose(features @ weights[:, run] + bias[run], expected, atol=1e-5)


def test_a_difference_of_means_puts_zero_between_the_classes():
    weights, bias = fit_means(np.array([[4.0, 1], [6, 1], [1, 1]]), np.array([[1], [1], [0]]))
    np.testing.assert_allclose(
        [*weights[:, 0], *bias], np.array([1, 0, -3]) / np.std([4, 6, 1]), atol=1e-12
    )


def test_the_bootstrap_counts_each_item_as_often_as_it_is_drawn():
    rng = np.random.default_rng(1)
    items, labels = rng.integers(12, size=50), rng.integers(-1, 2, size=50)
    scores = rng.integers(6, size=50) + labels
    bootstrap = Bootstrap(items, seed=7)
    aurocs, means = bootstrap.auroc(labels, scores), bootstrap.mean(scores, labels >= 0)
    draws, names = np.random.default_rng(7), np.unique(items)
    expected = []
    for draw in range(30):
        drawn = names[draws.integers(len(names), size=len(names))] if draw else names
        rows = np.concatenate([np.flatnonzero((items == item) & (labels >= 0)) for item in drawn])
        expected.append(roc_auc_score(labels[rows], scores[rows]))
        assert auroc(labels[rows], scores[rows]) == pytest.approx(expected[-1])
        assert means[draw] == pytest.approx(scores[rows].mean())
    assert aurocs[0] == pytest.approx(expected[0])
    # An AUROC's draws are spread out, but keep their order.
    assert (np.diff(np.array(expected[1:])[np.argsort(aurocs[1:30])]) > -1e-12).all()


def test_effect_size_and_p_value():
    assert cohens_d(np.array([1, 1, 1, 0, 0, 0]), np.array([2.0, 4, 6, 0, 2, 4])) == 1
    assert permutation_p(0.8, np.array([0.5, 0.8, 0.4])) == 0.5


@given(
    st.lists(st.sampled_from([(1,), (0,), (0, 0), (1, 0), (1, 1, 0), (-1,)]), min_size=6),
    st.integers(0, 9),
)
def test_folds_and_shuffles_treat_the_item_as_the_unit(kinds, seed):
    labels = np.concatenate(kinds)
    items = np.repeat(np.arange(len(kinds)), [len(kind) for kind in kinds])
    folds = item_folds(items, labels, seed)
    runs = with_shuffles(labels, items, folds, 5, seed)
    assert (runs[:, 0] == labels).all()
    for item, kind in enumerate(kinds):
        assert len(set(folds[items == item])) == 1
        for run in runs[items == item].T:
            assert (
                sorted(run) == sorted(kind)
                if len(set(kind)) > 1 or -1 in kind
                else len(set(run)) == 1
            )
    for side in (0, 1):
        assert len(set(folds[labels == side])) == min(FOLDS, len(set(items[labels == side])))


def test_shuffles_between_items_keep_each_folds_balance():
    labels, items = np.repeat([1, 0], [10, 40]), np.arange(50)
    folds = item_folds(items, labels, 0)
    runs = with_shuffles(labels, items, folds, 20, 0)
    assert len(np.unique(runs, axis=1).T) == 21
    assert all((runs[folds == fold].sum(axis=0) == 2).all() for fold in range(FOLDS))


def test_training_sets_that_are_solved_together_each_reach_scikit_learns_optimum():
    rng = np.random.default_rng(0)
    x, folds = rng.normal(size=(700, 520)).astype("f4") + 3, np.arange(700) % 3
    x[folds == 0, :50] *= 4  # Each set then has its own scale.
    y = (x[:, 60] + rng.normal(size=700) > 3).astype(int)
    trained = [folds != fold for fold in range(3)]
    for rows, probe in zip(trained, fit_together(x, y[:, None], trained), strict=True):
        scaled = StandardScaler().fit(x[rows].astype("f8")).transform(x.astype("f8"))
        exact = LogisticRegression(solver="newton-cg", tol=1e-9).fit(scaled[rows], y[rows])
        np.testing.assert_allclose(probe(x)[:, 0], exact.decision_function(scaled), atol=0.02)


@pytest.mark.parametrize("right", [0, 7, 20])
def test_a_share_has_wilsons_interval_and_copies_of_an_item_do_not_narrow_it(right):
    flags, items = np.arange(20) < right, np.arange(20)
    expected = [right / 20, *binomtest(right, 20).proportion_ci(method="wilson")]
    np.testing.assert_allclose(Bootstrap(items, 0).share(flags), expected, atol=1e-12)
    copied = Bootstrap(items.repeat(4), 0).share(flags.repeat(4))
    np.testing.assert_allclose(copied, expected, atol=1e-12)


def test_with_many_items_an_interval_is_delongs_and_a_fitted_scores_is_wider_by_half():
    rng = np.random.default_rng(0)
    labels, bootstrap = rng.integers(2, size=1000), Bootstrap(np.arange(1000), 0)
    scores = labels + rng.normal(size=1000)
    wins = scores[labels == 1, None] > scores[labels == 0]
    error = np.sqrt(sum(shares.var() / len(shares) for shares in (wins.mean(0), wins.mean(1))))
    for one, errors in ((bootstrap, 1.96), (bootstrap.widened, 1.5 * 1.96)):
        estimate, low, high = interval(one.auroc(labels, scores)).values
        assert estimate == pytest.approx(wins.mean())
        assert (high - low) / 2 == pytest.approx(errors * error, rel=0.05)


@pytest.mark.parametrize("how", ["auroc", "within_items"])
def test_a_perfect_score_and_its_lead_have_a_width_and_a_constant_score_has_none(how):
    labels, bootstrap = np.tile([1, 0], 32), Bootstrap(np.arange(32).repeat(2), 0)
    score = partial(getattr(bootstrap, how), labels)
    one, other = 20 * labels + np.random.default_rng(0).normal(size=(2, 64))
    trials = 64 if how == "auroc" else 32
    low = binomtest(trials, trials).proportion_ci(method="wilson").low
    np.testing.assert_allclose(interval(score(one)), [1, low, 1], atol=0.012)
    np.testing.assert_allclose(interval(score(-one)), [0, 0, 1 - low], atol=0.012)
    np.testing.assert_allclose(
        interval(score(one) - score(other)), [0, low - 1, 1 - low], atol=0.02
    )
    assert not interval(score(one) - score(2 * one)).any()
    assert (interval(score(np.zeros(64))) == 0.5).all()


def test_one_mistake_does_not_raise_the_lower_bound_of_a_perfect_score():
    labels, bootstrap = np.repeat([0, 1], 32), Bootstrap(np.arange(64), 0)
    perfect, swapped = np.arange(64), np.r_[:31, 32, 31, 33:64]
    lows = [interval(bootstrap.auroc(labels, scores))[1].item() for scores in (perfect, swapped)]
    assert lows[1] == pytest.approx(lows[0], abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("items", [10, 32])
def test_on_noise_the_interval_of_a_nested_auroc_is_seldom_above_chance(items):
    labels, item, runs = np.tile([1, 0], items), np.arange(items).repeat(2), []
    for seed in range(20):
        values = np.random.default_rng(seed).normal(size=(3, 2 * items, 64)).astype("f4")
        folds, bootstrap = item_folds(item, labels, seed), Bootstrap(item, seed).widened
        fits = CrossValidation(with_shuffles(labels, item, folds, 99, seed), folds, LOGISTIC)
        fit_layers([fits], [0, 1, 2], values.__getitem__)
        runs += [above(draws, 0.5) for draws in map(bootstrap.auroc, fits.labels.T, fits.nested.T)]
    assert 0.01 < np.mean(runs) <= 0.035
