"""The solver, the folds and the intervals, against scikit-learn and their own definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from analysis.stats.folds import FOLDS, item_folds, with_shuffles
from analysis.stats.intervals import Bootstrap, auroc, cohens_d, interval, permutation_p
from analysis.stats.logistic import fit_logistic, fit_means, fit_together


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
    for draw in range(30):
        drawn = names[draws.integers(len(names), size=len(names))] if draw else names
        rows = np.concatenate([np.flatnonzero((items == item) & (labels >= 0)) for item in drawn])
        assert aurocs[draw] == pytest.approx(roc_auc_score(labels[rows], scores[rows]))
        assert aurocs[draw] == pytest.approx(auroc(labels[rows], scores[rows]))
        assert means[draw] == pytest.approx(scores[rows].mean())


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


def test_the_interval_of_a_fitted_score_is_wider_by_the_root_of_two():
    rng = np.random.default_rng(0)
    labels, bootstrap = rng.integers(2, size=100), Bootstrap(np.arange(100), 0)
    scores = labels + rng.normal(size=100)
    plain, wide = (interval(one.auroc(labels, scores)) for one in (bootstrap, bootstrap.widened))
    np.testing.assert_allclose(wide - plain[0].item(), 2**0.5 * (plain - plain[0].item()))
