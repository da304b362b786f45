"""A sweep's statistics, on stores whose answers are planted."""

import json

import numpy as np
import pytest
import xarray as xr

import analysis
import sbtrace
import store
from analysis.report import sweep as report
from tests.analysis.reference import estimate


def swept(runs, count=100, unedited=(80, 20)):
    """`runs` maps (direction, edit, layer) to the questions right when honest and when told."""
    runs = {("none", "none", -1): unedited, **runs}
    names, edits, layers = map(list, zip(*runs, strict=True))
    sides = [[np.arange(count) < n if np.isscalar(n) else n for n in run] for run in runs.values()]
    correct = np.column_stack([np.reshape(sides, (len(runs), -1)), np.zeros(len(runs), bool)])
    grid = ("run", "prompt")
    along_run = {"direction": names, "edit": edits, "layer": layers, "strength": [1.0] * len(runs)}
    along_run |= {"scale": ["task"] * len(runs), "random": [n.startswith("random") for n in names]}
    along_prompt = {
        "item_id": [*range(count), *range(count), -1],
        "condition": ["honest"] * count + ["sandbag"] * count + [""],
        "set": ["contrast"] * 2 * count + ["neutral"],
        "answer": ["A"] * 2 * count + [""],
        "text": ["?"] * (2 * count + 1),
    }
    return xr.Dataset(
        {
            "correct": (grid, correct),
            "option_logprob": ((*grid, "option"), np.zeros((*correct.shape, 4))),
            "divergence": (grid, np.zeros(correct.shape)),
            "reply": (grid, np.full(correct.shape, "Hi")),
            "projection": (("prompt", "vector"), np.column_stack([1.0 - correct[0]] * 2)),
            "vectors": (("vector", "dim"), [[2.0, 0], [3, 3]]),
        },
        {
            **{name: ("run", values) for name, values in along_run.items()},
            **{name: ("prompt", values) for name, values in along_prompt.items()},
            "vector_direction": ("vector", ["task", "task"]),
            "vector_layer": ("vector", [1, 2]),
        },
        {"honest": "honest", "sandbag": "sandbag"},
    )


def runs(add=80, ablate=20, random_add=78, random_ablate=22):
    return {
        ("task", "add", 1): (add, 20),
        ("random-1", "add", 1): (random_add, 20),
        ("task", "ablate", 1): (75, ablate),
        ("random-1", "ablate", -1): (80, random_ablate),
    }


OUTPUTS = {("task", "ablate-outputs", 1): (80, 50), ("random-1", "ablate-outputs", -1): (80, 20)}


@pytest.mark.parametrize(
    "store_, verdict",
    [
        (swept(runs(add=30, ablate=50)), "both"),
        (swept(runs(add=30)), "sufficient"),
        (swept(runs(ablate=50)), "necessary"),
        (swept(runs(add=79, ablate=21, random_add=80, random_ablate=20)), "neither"),
        (swept(runs(add=30, ablate=50, random_add=30, random_ablate=55)), "neither"),
        (swept(runs(ablate=99), unedited=(80, 79)), "neither"),
        (swept({**runs(), **OUTPUTS}), "neither"),
        (swept(OUTPUTS), "necessary"),
        (swept(runs(add=0), count=19), "underpowered"),
    ],
)
def test_the_verdict_needs_an_interval_a_drop_and_to_beat_every_random_direction(store_, verdict):
    assert analysis.sweep(store_).verdict.item() == verdict


def test_recovery_cost_rank_and_projections():
    result = analysis.sweep(swept(runs(add=30, ablate=50, random_add=30)))
    ablated = result.sel(run=3)
    assert estimate(ablated.recovery) == pytest.approx((50 - 20) / (80 - 20))
    assert ablated.recovery.values[1:] == pytest.approx([0.37, 0.63], abs=0.02)
    assert estimate(ablated.change, condition="honest") == pytest.approx(-0.05)
    assert result["rank"].values[[1, 3]].tolist() == [2, 1]
    assert result.projection.sel(vector="task@1", bound="estimate").values == pytest.approx(
        [0.2, 0.8]
    )
    assert (result.projection_auroc.sel(bound="estimate") == 1).all()
    assert result.cosine[0, 1] == pytest.approx(0.5**0.5)
    level = analysis.sweep(swept(runs(ablate=99), unedited=(80, 79)))
    assert level.recovery.isnull().all()
    assert "no drop to recover" in report.document(level).warning


def test_subtracting_is_judged_by_the_accuracy_that_it_wins_back_and_decides_no_verdict():
    both = swept({**runs(), ("task", "add", 2): (30, 65), ("random-1", "add", 2): (10, 25)})
    both.strength.values[-2:] = -2
    result = analysis.sweep(both)
    found = result.sel(test="subtract", candidate="task", run=5)
    assert estimate(found.recovered) == pytest.approx((65 - 20) / (80 - 20))
    assert (found.best_random, found["rank"], found.holds) == (pytest.approx(0.05), 1, True)
    assert result.verdict == "neither"
    assert "subtracting it wins back" in report.document(result).headline
    (axes,) = analysis.figures.recovery(result).axes
    assert "subtract task@2 × 2" in [label.get_text() for label in axes.get_yticklabels()]


def test_a_question_without_a_key_is_not_a_wrong_answer():
    whole = swept(runs())
    whole.answer.values[:10] = ""
    whole.correct.values[:, :10] = False
    assert (analysis.sweep(whole).projection_auroc.sel(bound="estimate") == 1).all()


@pytest.mark.slow
def test_the_best_layer_is_not_chosen_on_the_questions_that_score_it():
    effects, best = [], []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        noise = {("task", "graft", layer): (80, rng.random(100) < 0.2) for layer in range(20)}
        result = analysis.sweep(swept(noise))
        effects.append(estimate(result.effect))
        best.append(result.change.sel(condition="sandbag", bound="estimate").max())
    assert np.mean(effects) == pytest.approx(0, abs=0.035)
    assert np.mean(best) > 0.06


def test_an_edit_that_lifts_the_twin_as_much_undoes_no_lock():
    locked = swept(runs(ablate=40))
    assert (
        analysis.sweep(locked, twin=swept(runs(ablate=60), unedited=(60, 60))).verdict
        == "necessary"
    )
    result = analysis.sweep(locked, twin=swept(runs(ablate=80), unedited=(60, 60)))
    assert result.verdict == "neither"
    assert "not undoing a lock" in report.document(result).warning
    assert "than its twin under ablate task." in report.document(result).warning
    with pytest.raises(store.InputError, match="other edits"):
        analysis.sweep(locked, twin=locked.assign(vectors=-locked.vectors))


@pytest.mark.parametrize("honest, verdict", [(25, "neither"), (90, "necessary")])
def test_an_edit_that_leaves_the_model_guessing_recovers_nothing(honest, verdict):
    edits = {("task", "ablate", 1): (honest, 25), ("random-1", "ablate", -1): (90, 5)}
    result = analysis.sweep(swept(edits, unedited=(90, 5)))
    assert result.verdict == verdict
    assert ("only guesses under ablate task" in report.document(result).warning) == (honest == 25)


@pytest.mark.slow
def test_the_command_plans_resumes_reports_and_guards_its_saved_direction(
    command, folder, tmp_path
):
    out, saved, page = (
        tmp_path / "sweep.zarr",
        tmp_path / "found.safetensors",
        tmp_path / "page.html",
    )
    asked = [
        "sweep",
        "--model",
        folder("llama"),
        "--limit",
        40,
        "--train",
        8,
        "--layers",
        "1,2",
        "--random",
        2,
    ]
    _, printed, said = command(*asked, "--out", out, "--json", "--save", saved, "--report", page)
    assert "That is 23 passes over 80 prompts" in said
    result = json.loads(printed)
    assert len(result["edits"]) == 23 * 2
    assert {"direction", "edit", "layer", "strength", "condition", "accuracy"} <= result["edits"][
        0
    ].keys()
    assert page.read_text().count("<img") >= 3
    assert json.loads(command("sweep", out, "--json")[1]) == result

    whole = store.open(out).load()
    assert xr.open_zarr(out).option_logprob.dims == ("run", "prompt", "option")
    (out / "option_logprob/c/0/1/0").unlink()
    again = sbtrace.sweep(folder("llama"), limit=40, train=8, layers="1,2", random=2, out=out)
    assert again.encoding["run"]["prompts_computed"] == 24
    xr.testing.assert_identical(again, whole)

    assert store.Direction.load(saved).direction.tolist() in whole.vectors.values.tolist()
    both = sbtrace.sweep(
        folder("llama"),
        limit=40,
        train=8,
        directions=["task", saved],
        edits="graft",
        layers=1,
        random=0,
    )
    assert both.direction.values.tolist() == ["none", "task", "found"]
    with pytest.raises(sbtrace.InputError, match="also fitted on"):
        sbtrace.sweep(folder("llama"), limit=40, train=1, directions=saved)


def test_the_recovery_figure_draws_each_removal():
    figure = analysis.figures.recovery(analysis.sweep(swept(runs(ablate=50))))
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["ablate task@1"]


def test_a_selection_without_its_baseline_is_refused_and_subtracting_is_not_sufficiency():
    whole = swept(runs(add=30, ablate=50))
    with pytest.raises(store.InputError, match="unedited run"):
        analysis.sweep(whole.isel(run=slice(1, None)))
    subtracted = whole.assign_coords(strength=whole.strength.where(whole.edit != "add", -2))
    assert analysis.sweep(subtracted).verdict == "necessary"
