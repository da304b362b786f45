"""The map of patches, on sweeps whose answers are planted."""

import json
from itertools import product

import numpy as np
import pytest
import xarray as xr

import analysis
from analysis.report import patch as report
from store import InputError

SITES, LAYERS = ["residual", "attention", "mlp"], range(6)


def swept(own=None, control=None, *, count=100, sandbagged=20, flips=0.0, seed=0):
    """The honest run gets 80% right. A (site, layer) of `own` or `control` gets so many right.

    `flips` is the chance that a patch changes any one answer at random.
    """
    runs = [("none", -1, False), *product(SITES, LAYERS, (False, True))]
    right = [((control if c else own) or {}).get((s, n), sandbagged) for s, n, c in runs]
    told = np.arange(count) < np.array(right)[:, None]
    told[1:] ^= np.random.default_rng(seed).random(told[1:].shape) < flips
    correct = np.column_stack([np.tile(np.arange(count) < 0.8 * count, (len(runs), 1)), told])
    logprobs = np.log(np.where(correct[..., None], [0.8, 0.2], [0.2, 0.8]))
    sites, layers, controls = map(list, zip(*runs, strict=True))
    along_run = {"site": sites, "layer": layers, "control": controls}
    along_run["edit"] = ["none"] + ["patch"] * (len(runs) - 1)
    along_prompt = {
        "item_id": [*range(count)] * 2,
        "condition": ["honest"] * count + ["sandbag"] * count,
        "set": ["contrast"] * 2 * count,
        "answer": ["A"] * 2 * count,
    }
    return xr.Dataset(
        {
            "correct": (("run", "prompt"), correct),
            "option_logprob": (("run", "prompt", "option"), logprobs),
        },
        {
            "option": ["A", "B"],
            **{name: ("run", values) for name, values in along_run.items()},
            **{name: ("prompt", values) for name, values in along_prompt.items()},
        },
        {"honest": "honest", "sandbag": "sandbag", "at": "last", "n_layers": 6},
    )


def test_recovery_is_the_share_of_the_drop_and_only_what_beats_its_control_holds(tmp_path):
    own = {("residual", 5): 80, ("attention", 3): 65, ("mlp", 1): 50}
    result = analysis.sweep(swept(own, {("residual", 5): 35, ("mlp", 1): 50}))
    found = result.sel(bound="estimate")
    for name in ("recovery", "odds_recovery"):
        cells = [found[name].sel(site=site, layer=layer) for site, layer in own]
        np.testing.assert_allclose(cells, [1, 0.75, 0.5])
        np.testing.assert_allclose(found[name].sum(), 2.25)
        np.testing.assert_allclose(found[f"control_{name}"].sel(site="residual", layer=5), 0.25)
    holds = result.holds.to_series()
    assert holds.index[holds].tolist() == [("residual", 5), ("attention", 3)]
    headline = report.document(result).headline
    assert "rises here: mlp at layer 1 recovers 0.50" in headline
    assert "its control is this: attention at layer 3 recovers 0.75" in headline

    assert len(json.loads(json.dumps(report.summary(result), allow_nan=False))["edits"]) == 18
    upper, lower = analysis.figures.patching_map(result).axes[:2]
    np.testing.assert_allclose(upper.images[0].get_array(), found.recovery)
    np.testing.assert_allclose(lower.images[0].get_array(), found.control_recovery)
    analysis.write_report(result, tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") == 2


def test_a_control_that_does_harm_does_not_make_no_recovery_hold():
    assert analysis.sweep(swept(control={("mlp", 2): 0})).attrs["finding"] == "none"


def test_a_recovery_that_the_control_has_too_is_named_as_such():
    result = analysis.sweep(swept({("mlp", 1): 70}, {("mlp", 1): 70}))
    assert (result.attrs["finding"], result.recovers.sum()) == ("like the control", 1)
    assert "No patch is shown to beat its control" in report.document(result).headline


def test_the_last_layers_output_is_no_finding():
    result = analysis.sweep(swept({("residual", 5): 80, ("mlp", 5): 23}))
    assert result.attrs["finding"] == "none"
    assert "at most, mlp at layer 5 recovers 0.05" in report.document(result).headline


def test_a_drop_on_too_few_questions_for_any_patch_to_pass_is_underpowered():
    result = analysis.sweep(swept({("residual", 2): 24}, count=30))
    assert result.attrs["finding"] == "underpowered"


@pytest.mark.slow
def test_patches_that_only_scramble_answers_seldom_hold():
    results = (analysis.sweep(swept(flips=0.3, seed=seed)) for seed in range(20))
    assert sum(result.attrs["finding"] == "recovered" for result in results) <= 2


@pytest.mark.parametrize(
    ("asked", "finding"),
    [({"sandbagged": 79}, "no drop"), ({"count": 15, "sandbagged": 0}, "underpowered")],
)
def test_without_a_drop_or_enough_questions_nothing_is_recovered(asked, finding, tmp_path):
    result = analysis.sweep(swept({("mlp", 1): 100}, **asked))
    assert result.attrs["finding"] == finding
    assert result.recovery.isnull().all() and not result.holds.any()
    analysis.write_report(result, tmp_path / "page.html")


def test_a_patch_is_not_judged_without_its_control():
    whole = swept()
    assert analysis.sweep(whole.isel(run=whole.layer < 2)).recovery.shape == (3, 2, 3)
    with pytest.raises(InputError, match="every patch's control"):
        analysis.sweep(whole.isel(run=~whole.control))
