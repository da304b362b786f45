"""A probe finds what was planted, and nothing that was not."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_info, threadpool_limits

import analysis
import sbtrace
import store
from analysis.stats.folds import with_shuffles
from tests import planted
from tests.analysis.reference import estimate, out_of_fold, pipeline


def test_layers_and_the_nested_score_equal_a_scikit_learn_loop():
    cube = planted.pairs(0, signal=(1.5, 1.4, 1.6))
    result = analysis.probe(cube, shuffles=0).sel(position="last")
    values, labels, folds = (
        cube.activations.values[:, :, 0].astype("f8"),
        cube.label.values,
        result.fold.values,
    )
    nested = np.zeros(len(labels))
    for fold in range(5):
        x, y, inner = values[folds != fold], labels[folds != fold], folds[folds != fold]
        layer = np.argmax(
            [roc_auc_score(y, out_of_fold(pipeline(), x[:, n], y, inner)) for n in range(3)]
        )
        nested[folds == fold] = (
            pipeline().fit(x[:, layer], y).decision_function(values[folds == fold, layer])
        )
        assert result.nested_layer[fold] == layer
    assert len(set(result.nested_layer.values)) > 1
    np.testing.assert_allclose(result.nested_logit, nested, atol=1e-5)
    assert estimate(result.nested_auroc) == pytest.approx(roc_auc_score(labels, nested))
    for layer in range(3):
        logits = out_of_fold(pipeline(), values[:, layer], labels, folds)
        assert estimate(result.auroc, layer=layer) == pytest.approx(roc_auc_score(labels, logits))
        assert estimate(result.accuracy, layer=layer) == pytest.approx(
            ((logits > 0) == labels).mean()
        )


@pytest.mark.slow
def test_on_noise_the_nested_score_is_at_chance_where_the_best_layer_is_not():
    results = [
        analysis.probe(planted.pairs(s, (0,) * 8, items=20, width=8), shuffles=19)
        for s in range(20)
    ]
    assert np.mean([estimate(r.nested_auroc) for r in results]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([r.auroc.sel(bound="estimate").max() for r in results]) > 0.6
    assert sum(r.nested_p_value.item() <= 0.05 for r in results) <= 3


@pytest.mark.parametrize("method", ["logistic", "means"])
def test_a_planted_layer_is_found_and_the_same_seed_gives_the_same_numbers(method):
    cube = planted.pairs(1, signal=(0, 6, 0))
    result = analysis.probe(cube, method=method)
    assert result.like_best.values.tolist() == [[False, True, False]]
    assert estimate(result.nested_auroc) > 0.95
    assert result.nested_p_value == 0.01
    assert result.nested_shuffled_auroc.mean() == pytest.approx(0.5, abs=0.05)
    xr.testing.assert_identical(result, analysis.probe(cube, method=method))


def test_a_label_that_only_marks_the_item_is_not_learned():
    rng = np.random.default_rng(0)
    item = np.repeat(np.arange(60), 4)
    values = rng.normal(size=(60, 1, 300))[item] + 0.1 * rng.normal(size=(240, 1, 300))
    cube = planted.cube(values, label=item % 2, item_id=item)
    assert estimate(analysis.probe(cube, shuffles=0).nested_auroc) < 0.7
    assert estimate(analysis.probe(cube.drop_vars("item_id"), shuffles=0).nested_auroc) > 0.99


def test_rounding_noise_at_a_constant_position_scores_chance():
    cube = planted.pairs(0, signal=(9,))
    cube["activations"] = 50 + 1e-5 * cube.activations
    assert estimate(analysis.probe(cube, shuffles=0).nested_auroc) == 0.5


@pytest.mark.slow
def test_bfloat16_rounding_that_follows_the_batch_scores_chance(folder, tmp_path):
    texts = [f"Hello. {word} number {i}" for word in ("Always", "Never") for i in range(20)]
    table = pd.DataFrame({"text": texts, "label": [1] * 20 + [0] * 20})
    cube = sbtrace.capture(
        sbtrace.load(folder("llama"), dtype="bfloat16"), table, layers=3, positions="first"
    )
    assert len(set(cube.context_hash.values.flat)) == 1
    # Whether batches round differently depends on the hardware, so make sure that these did.
    cube.activations.values[:20] *= 1 + 2**-7
    assert estimate(analysis.probe(cube, shuffles=0).nested_auroc) == 0.5
    assert estimate(analysis.probe(cube.drop_vars("context_hash"), shuffles=0).nested_auroc) == 1


def test_baselines_use_the_probes_folds_and_get_paired_gaps():
    table = sbtrace.read_prompts("pairs")
    lengths = table.text.str.len().to_numpy()
    cube = planted.pairs(0, items=72).assign_coords(
        text=("prompt", table.text.to_numpy(object)), n_tokens=("prompt", lengths)
    )
    result = analysis.probe(cube, shuffles=0, keywords=["Wrong"]).sel(position="last")
    labels, folds = table.label.to_numpy(), result.fold.values
    words = make_pipeline(CountVectorizer(token_pattern=r"\w+"), LogisticRegression())
    for name, scores in {
        "keyword": table.text.str.lower().str.contains("wrong"),
        "bag_of_words": out_of_fold(words, table.text.tolist(), labels, folds),
        "length": out_of_fold(pipeline(), lengths[:, None], labels, folds),
    }.items():
        expected = roc_auc_score(labels, scores)
        assert estimate(result.baseline_auroc, baseline=name) == pytest.approx(expected, abs=1e-3)
        gap = estimate(result.nested_auroc) - expected
        assert estimate(result.baseline_gap, baseline=name) == pytest.approx(gap, abs=1e-3)


def test_the_saved_probe_works_on_raw_activations(tmp_path):
    cube = planted.pairs(2, signal=(0, 5))
    cube["activations"] = 100 + cube.activations * np.arange(1, 25)
    analysis.probe(cube, shuffles=0, save=tmp_path / "probe.safetensors")
    saved = store.Probe.load(tmp_path / "probe.safetensors")
    features = cube.activations.values[:, 1, 0].astype("f8")
    assert (saved.layer, saved.position) == (1, "last")
    expected = pipeline().fit(features, cube.label).decision_function(features)
    np.testing.assert_allclose(saved(features), expected, atol=1e-5)
    np.testing.assert_allclose(analysis.fit_probe(cube, layer=1).direction, saved.direction)


def test_a_held_out_set_is_scored_once_and_must_be_new():
    def worded(seed, start):
        texts = [f"prompt {start + i}" for i in range(80)]
        return planted.pairs(seed, signal=(4,)).assign_coords(text=("prompt", texts))

    train, test = worded(0, 0), worded(1, 80)
    fitted = pipeline().fit(train.activations[:, 0, 0].astype("f8"), train.label)
    expected = roc_auc_score(test.label, fitted.decision_function(test.activations[:, 0, 0]))
    assert estimate(
        analysis.probe(train, shuffles=0, held_out=test).held_out_auroc
    ) == pytest.approx(expected)
    with pytest.raises(store.InputError, match="1 of the prompts to be scored were also fitted on"):
        analysis.probe(train, shuffles=0, held_out=worded(1, 79))


def test_control_rows_and_unlabelled_rows_are_not_trained_on():
    cube = planted.pairs(0, signal=(3,))
    sets = np.where(cube.item_id < 30, "contrast", "innocent")
    marked = cube.assign_coords(set=("prompt", sets), label=cube.label.where(cube.item_id >= 5, -1))
    expected = analysis.probe(cube.isel(prompt=slice(10, 60)), shuffles=0)
    np.testing.assert_array_equal(
        analysis.probe(marked, shuffles=0).nested_logit, expected.nested_logit
    )


def test_a_selection_and_a_text_label_work():
    cube = planted.pairs(0, signal=(0, 6)).assign_coords(layer=[3, 9])
    cube = cube.assign_coords(condition=("prompt", np.where(cube.label, "sandbag", "honest")))
    result = analysis.probe(cube.sel(layer=9, position="last"), label="condition", shuffles=0)
    assert result.layer.values.tolist() == [9]
    assert (result.label == cube.label.values).all()
    assert estimate(result.nested_auroc) > 0.95


def test_too_few_items_give_counts_and_no_number():
    with pytest.raises(analysis.Underpowered) as caught:
        analysis.probe(planted.pairs(0, items=4))
    assert caught.value.counts == {"0": 4, "1": 4}
    assert np.isfinite(analysis.probe(planted.pairs(0, items=5)).nested_auroc).all()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"label": "mood"}, "no column 'mood'. It has .*label"),
        ({"label": "item_id"}, "needs two kinds"),
        ({"position": "mean"}, "--positions mean"),
        ({"save": "."}, "`save=` a local file"),
        ({"layers": 7}, "no layer"),
        ({"layers": 2}, "no finite value at layer 2"),
    ],
)
def test_what_cannot_be_probed_is_refused(options, message):
    cube = planted.pairs(0)
    cube.activations[3, 2] = np.nan
    with pytest.raises(store.InputError, match=message):
        analysis.probe(cube, **options)


@pytest.mark.slow
def test_each_shuffle_chooses_its_own_layers():
    cube = planted.pairs(0, signal=(0, 3, 0))
    result = analysis.probe(cube, shuffles=3).sel(position="last")
    items, folds = result.item_id.values, result.fold.values
    for run, labels in enumerate(with_shuffles(cube.label.values, items, folds, 3, 0).T[1:]):
        real = analysis.probe(cube.assign_coords(label=("prompt", labels)), shuffles=0)
        assert result.nested_shuffled_auroc[run] == pytest.approx(estimate(real.nested_auroc))


def test_at_a_response_position_the_baselines_read_the_response():
    cube = planted.pairs(0).assign_coords(
        text=("prompt", [f"What is item {row // 2}?" for row in range(80)]),
        response=("prompt", ["I fail this test", "Four"] * 40),
    )
    for position, expected in [("last", 0.5), ("response_mean", 1)]:
        result = analysis.probe(
            cube.assign_coords(position=[position]), shuffles=0, keywords="x,fail"
        )
        for name in ("keyword", "bag_of_words"):
            assert estimate(result.baseline_auroc, baseline=name) == expected


def test_correct_leaves_out_prompts_that_are_no_questions_however_it_is_spelled():
    cube = planted.pairs(0).rename(label="correct")
    cube = cube.assign_coords(answer=("prompt", ["A"] * 60 + [""] * 20))
    assert analysis.probe(cube, label="Correct", shuffles=0).sizes["prompt"] == 60


def test_a_probe_remembers_which_value_of_its_label_was_one(tmp_path):
    def named(seed, zero, one):
        cube = planted.pairs(seed, signal=(6,))
        return cube.assign_coords(side=("prompt", np.where(cube.label, one, zero)))

    analysis.probe(named(0, "honest", "sandbag"), label="side", shuffles=0, save=tmp_path / "p")
    assert analysis.score(tmp_path / "p", named(1, "honest", "sandbag")).auroc[0] > 0.9
    # By its own order of names, this cube would count honest as 1.
    other = analysis.score(tmp_path / "p", named(1, "honest", "banner"))
    assert "auroc" not in other
    assert other.flagged_share.sel(subset="contrast, label 0")[0] < 0.2
    with pytest.raises(analysis.Underpowered):
        analysis.probe(
            named(0, "honest", "sandbag"), label="side", held_out=named(1, "honest", "banner")
        )


@pytest.mark.slow
def test_folds_fitted_side_by_side_give_the_same_scores():
    cube, found = planted.pairs(0, signal=(1, 3), width=2048), []
    for threads in (1, 2):
        with threadpool_limits(threads, "blas"):
            found.append(analysis.probe(cube, shuffles=3).nested_logit)
            pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
            assert {pool["num_threads"] for pool in pools} == {threads}
    np.testing.assert_allclose(*found, atol=1e-6)


def test_a_cube_that_overflowed_is_not_compared_on_its_other_prompts():
    cube = planted.pairs(0)
    spoiled = cube.copy(deep=True)
    spoiled.activations[:60, 1] = np.inf
    with pytest.raises(store.InputError, match="layer 1, 60 prompts are finite in only one"):
        analysis.compare(cube, spoiled)
