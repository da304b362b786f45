"""A planted rotation is recovered, noise is not, and a saved probe scores new prompts."""

import csv

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score

import analysis
import store
from analysis.options import ScoreOptions
from analysis.probes.flagging import check_score
from analysis.probes.transferring import controls_above_chance, transfers, unguarded
from analysis.report import document_of
from analysis.report import transfer as report
from analysis.stats.intervals import bounded, stacked
from tests import planted
from tests.analysis.reference import estimate


def models(anchors=300, seed=0):
    """Two widths and depths that hold the same 12 features, one of which carries the label."""
    rng = np.random.default_rng(seed)
    label = np.array([1, 0] * 32 + [-1] * anchors)
    features = rng.normal(size=(len(label), 12)) * np.linspace(1, 2, 12)
    features[:, 0] += 5 * (label == 1)
    columns = {
        "label": label,
        "item_id": [*np.repeat(range(32), 2), *range(32, 32 + anchors)],
        "set": np.where(label < 0, "neutral", "contrast"),
        "text": [f"prompt {seed} {i}" for i in range(len(label))],
    }

    def model(name, width, layers, scale):
        axes = np.linalg.qr(np.random.default_rng(width).normal(size=(width, 12)))[0].T
        values = scale * (features @ axes + 3)[:, None] + 0.01 * rng.normal(
            size=(len(label), layers, width)
        )
        return planted.cube(values, **columns).assign_attrs(model=name)

    return model("small", 40, 4, 1), model("large", 90, 7, 5)


def test_a_planted_rotation_is_recovered_and_every_control_is_at_chance(tmp_path):
    source, target = models()
    shuffled = target.isel(prompt=np.random.default_rng(0).permutation(364))
    saves = {"save": tmp_path / "probe", "save_alignment": tmp_path / "alignment"}
    result = analysis.transfer(source, shuffled, k=12, **saves)
    assert estimate(result.aligned) == pytest.approx(estimate(result.target_own_k), abs=0.02)
    assert estimate(result.aligned) > 0.97
    assert result.alignment_p_value <= 0.01
    assert result.controls.sel(bound="estimate").values == pytest.approx([0.5] * 4, abs=0.1)
    assert (result.attrs["source"]["layer"], result.attrs["target"]["layer"]) == (2, 4)
    found = report.summary(result)
    assert found["transfers"] is result.attrs["transfers"] is True
    assert found["control_above_chance"] == dict.fromkeys(found["controls"], False)
    assert not report.document(result).warning
    result.control_above_chance.loc["noise_target"] = True
    assert "Do not trust this result" in report.document(result).warning
    assert result.unchanged.isnull().all()
    assert estimate(result.aligned_by_k, k=2) < 0.9

    new_source, new_target = models(seed=1)
    alignment = store.Alignment.load(tmp_path / "alignment")
    np.testing.assert_allclose(
        alignment(new_target.activations[:, 4, 0]), new_source.activations[:, 2, 0], atol=0.06
    )
    assert (
        estimate(analysis.score(tmp_path / "probe", new_target, allow_uncalibrated=True).auroc)
        > 0.97
    )
    probe = analysis.fit_probe(source, layer=2)
    carried = analysis.score(
        probe, new_target, alignment=tmp_path / "alignment", allow_uncalibrated=True
    )
    np.testing.assert_allclose(
        carried.logit, probe(alignment(new_target.activations[:, 4, 0])), atol=1e-6
    )
    with pytest.raises(store.InputError, match="made for large"):
        analysis.score(tmp_path / "probe", new_source, allow_uncalibrated=True)


@pytest.mark.parametrize(
    "low, labels_p, anchors_p, control, expected",
    [
        (0.51, 0.05, 0.05, 0.55, True),
        (0.5, 0.05, 0.05, 0.4, False),
        (0.9, 0.06, 0.01, 0.4, False),
        (0.9, 0.01, 0.06, 0.4, False),
        (0.9, 0.01, 0.01, 0.56, False),
        (np.nan, np.nan, np.nan, np.nan, False),
    ],
)
def test_a_transfer_needs_its_interval_both_p_values_and_controls_at_chance(
    low, labels_p, anchors_p, control, expected
):
    scores = {"aligned": bounded(0.95, low, 1), "p_value": labels_p, "alignment_p_value": anchors_p}
    scores["controls"] = stacked({"noise_target": bounded(0.7, control, 0.9)}, "control")
    assert transfers(xr.Dataset(scores)) is expected


def test_a_control_is_above_chance_only_if_its_whole_interval_is():
    controls = stacked({low: bounded(0.7, low, 0.9) for low in (0.4, 0.55, 0.56)}, "control")
    found = controls_above_chance(xr.Dataset({"controls": controls}))
    assert found.values.tolist() == [False, False, True]


@pytest.mark.slow
def test_a_noise_target_stays_at_chance():
    source, target = models()
    scores = []
    for seed in range(6):
        noise = np.random.default_rng(seed).normal(size=target.activations.shape)
        noisy = target.copy(data={"activations": noise}).isel(layer=[4])
        scores.append(estimate(analysis.transfer(source.isel(layer=[2]), noisy, k=12).aligned))
    assert np.mean(scores) == pytest.approx(0.5, abs=0.07)


def test_the_unguarded_fit_carries_a_probe_to_noise():
    cube = planted.pairs(0, signal=(1,), items=32, width=576)
    curve = unguarded(cube.activations.values[:, 0, 0], cube.label.values, seed=0)
    assert curve.sel(unguarded_k=63) == 1
    assert curve.sel(unguarded_k=2) < 0.7


@pytest.mark.parametrize("texts", [True, False])
def test_anchors_that_overlap_the_scored_prompts_are_refused(texts):
    def overlapping(cube):
        again = cube.isel(prompt=[3]).assign_coords(set=("prompt", ["neutral"]))
        return xr.concat([cube, again], "prompt").drop_vars([] if texts else "text")

    with pytest.raises(store.InputError, match="1 anchors overlap"):
        analysis.transfer(*map(overlapping, models()), k=4)


@pytest.mark.parametrize(
    "anchors, message", [(100, "at most `k=25`"), (0, "needs neutral prompts")]
)
def test_too_few_anchors_are_refused(anchors, message):
    with pytest.raises(store.InputError, match=message):
        analysis.transfer(*models(anchors))


@pytest.mark.slow
def test_a_threshold_keeps_its_false_alarm_rate_on_new_prompts():
    probe = store.Probe(direction=np.ones(1), bias=0.0, layer=0, position="last")
    rng = np.random.default_rng(0)
    new = planted.cube(rng.normal(size=(4000, 1, 1)))
    calibrations = (planted.cube(rng.normal(size=(39, 1, 1))) for _ in range(150))
    few = new.isel(prompt=slice(20))
    results = [analysis.score(probe, few, calibrate=c, false_alarm_rate=0.05) for c in calibrations]
    assert all((one.flagged == (one.logit > one.attrs["threshold"])).all() for one in results)
    logits = analysis.score(probe, new).logit.values
    rates = [(logits > one.attrs["threshold"]).mean() for one in results]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.008)
    with pytest.raises(store.InputError, match="needs 99 calibration prompts"):
        analysis.score(probe, new, calibrate=new.isel(prompt=slice(98)))


def test_calibration_and_training_prompts_are_kept_out_of_the_rates():
    train, test = models()[0], models(seed=1)[0]
    probe = analysis.fit_probe(train, layer=0)
    result = analysis.score(probe, test, calibrate="neutral")
    assert result.sizes["prompt"] == 64
    assert estimate(result.auroc) == pytest.approx(roc_auc_score(result.label, result.logit))
    assert result.attrs["threshold"] == pytest.approx(
        np.sort(probe(test.activations[64:, 0, 0]))[-3]
    )
    again = analysis.score(probe, train)
    assert (again.fitted_on.sum(), "auroc" in again) == (64, False)
    with pytest.raises(store.InputError, match="separate prompts"):
        analysis.score(probe, test, calibrate=test)


@pytest.mark.parametrize("shift", [0, 3])
def test_a_threshold_from_other_prompts_is_compared_with_the_harmless_ones_scored(shift):
    probe = store.Probe(direction=np.ones(1), bias=0.0, layer=0, position="last")
    chat, task = np.random.default_rng(0).normal(size=(2, 300, 1, 1))
    scored = planted.cube(task + shift, label=[0] * 300)
    result = analysis.score(probe, scored, calibrate=planted.cube(chat))
    assert ("does not hold" in document_of(result).warning) == bool(shift)


def test_text_in_a_csv_cannot_become_a_formula(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2", "+x", "\t=1", "a;=1", "plain"]
    cube = planted.cube(-np.ones((7, 1, 2)), text=texts, **{"=name": range(7)})
    for name in ("scores.csv", "scores.parquet"):
        analysis.score(np.ones(2), cube, layer=0, out=tmp_path / name, allow_uncalibrated=True)
    with (tmp_path / "scores.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert (rows[0]["logit"], rows[1]["'=name"]) == ("-2.0", "1")
    assert pd.read_parquet(tmp_path / "scores.parquet").text.tolist() == texts


@pytest.mark.slow
def test_a_lucky_rotation_from_meaningless_anchors_is_not_called_a_transfer():
    source, target = (cube.isel(layer=[2]).assign_coords(layer=[2]) for cube in models())
    target.activations.values[64:] = np.random.default_rng(9).permutation(
        target.activations.values[64:]
    )
    result = analysis.transfer(source, target, k=12)
    assert result.highest_run.sel(control="shuffled_correspondence") > 0.75
    # Its interval and the shuffled labels would both pass it. Only the shuffled anchors do not.
    assert result.aligned.sel(bound="low") > 0.5
    assert result.p_value <= 0.05 < result.alignment_p_value
    assert report.summary(result)["transfers"] is False
    assert result.attrs["target"]["depth"] == pytest.approx(2 / 3)


def test_score_is_checked_before_there_is_a_cube_to_score(tmp_path):
    probe = analysis.fit_probe(models()[0], layer=0)
    assert check_score(probe, ScoreOptions(calibrate="neutral")) is probe
    assert check_score(np.ones(40), ScoreOptions(layer=2, calibrate="neutral")).layer == 2
    for options, message in [
        ({"calibrate": "neutral", "false_alarm_rate": 0}, "must be a number, above 0"),
        ({"calibrate": tmp_path / "missing.zarr"}, "There is nothing at"),
        ({"out": tmp_path / "scores.txt"}, "cannot be written as"),
        ({"parts": "answer"}, "for a probe of tokens"),
    ]:
        with pytest.raises(store.InputError, match=message):
            check_score(probe, ScoreOptions(**options))
