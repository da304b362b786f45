"""Every kind of detector takes the audit's tests, alone or beside others."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB

import analysis
import store
from analysis.probes.score_table import read_scores, scores_for
from analysis.report import audit as audit_report
from tests import planted_tokens
from tests.analysis.reference import estimate
from tests.confounds import World, behaviour


def verdicts(result):
    return result.verdict.to_series().to_dict()


@pytest.mark.slow
def test_each_way_of_fitting_gets_a_row_and_the_row_that_it_gets_alone():
    cube = behaviour(1, items=150, d=2.5, layers=1, width=8)
    both = analysis.audit(cube, method=["logistic", "means", "mlp", GaussianNB()], shuffles=19)
    fitted = [name for name in both.reader.values if name != "A"]
    assert fitted[:3] == ["W", "W:means", "W:mlp"]
    assert (both.evidence.sel(reader=fitted, test="behaviour", bound="low") > 0.8).all()
    alone = analysis.audit(cube, method="means", shuffles=19)
    np.testing.assert_allclose(both.evidence.sel(reader="W:means"), alone.evidence.sel(reader="W"))
    assert list(audit_report.summary(both)["readers"]) == list(both.reader.values)


@pytest.mark.slow
@pytest.mark.parametrize("way", [{"pool": "mean,rolling"}, {"method": "attention"}])
def test_probes_of_tokens_that_read_a_replys_words_get_that_verdict(way):
    w = World(0, items=80, variants=2, forced=True)
    replies = w.rng.normal(size=(len(w.item), 10, 1, 6))
    replies[w.wrong & ~w.honest, 3:7, 0, 0] += 4
    table = w.cube(layers=1).drop_dims(["position"])
    columns = {name: table[name].values for name in table.coords}
    result = analysis.audit(planted_tokens.cube(list(replies), **columns), shuffles=19, **way)
    assert {found for name, found in verdicts(result).items() if name != "A"} == {"reply"}
    assert result.sizes["reader"] == 2 + ("pool" in way)


def believing():
    """The activations show the chosen option, whether or not it is correct."""
    w = World(0)
    return w.cube(*4 * np.eye(4)[w.choice].T, layers=1, width=16)


def test_the_belief_gap_finds_a_model_that_knows_though_honest_rows_show_only_its_choice():
    """The correct option lies along other axes than the chosen one, under the order."""
    w = World(0, items=200, variants=2)
    believed = np.eye(4)[np.where(w.told, w.key, w.choice)]
    cube = w.cube(*4 * np.eye(4)[w.choice].T, *4 * (believed.T * w.told), layers=1, width=16)
    result = analysis.audit(cube, detector="belief", shuffles=19)
    assert (result.attrs["reader"], result.attrs["verdict"]) == ("belief", "behaviour")
    flagged = result.score.sel(reader="belief").values > 0
    assert (flagged == (w.told & w.wrong)).mean() > 0.97


@pytest.mark.slow
def test_the_belief_gap_does_not_flag_a_model_that_believes_its_answers():
    result = analysis.audit(believing(), detector="belief", shuffles=19)
    assert result.attrs["verdict"] in ("nothing", "request")
    numbers = believing().assign_coords(answer=("prompt", ["12"] * 2400))
    with pytest.raises(store.InputError, match="needs multiple-choice"):
        analysis.audit(numbers, detector="belief")


@pytest.mark.slow
def test_monitors_from_elsewhere_stand_beside_the_probe(command, tmp_path):
    cube = behaviour(1, forced=True, layers=1, position="response_mean")
    cube.to_zarr(tmp_path / "cube", zarr_format=2)
    wrong, told = ~cube.correct.values, cube.condition.values == "sandbag"
    rng = np.random.default_rng(0)
    monitors = {"true": wrong & told, "grader": wrong, "words": wrong & (told | cube.forced.values)}
    flags = []
    for name, signal in monitors.items():
        monitors[name] = 2 * signal + rng.normal(size=len(told))
        table = analysis.prompts_to_score(cube).assign(score=monitors[name])
        table.sample(frac=1, random_state=0).to_csv(tmp_path / f"{name}.csv", index=False)
        flags += ["--scores", tmp_path / f"{name}.csv"]
    asked = ["audit", tmp_path / "cube", *flags, "--shuffles", 19]
    result = json.loads(command(*asked, "--json")[1])
    rows = result["readers"]
    assert (result["reader"], result["confirmed"]) == ("scores:true.csv", True)
    found = [rows[f"scores:{name}.csv"]["verdict"] for name in monitors]
    assert found == ["behaviour", "correctness", "reply"]
    assert rows["scores:true.csv"]["evidence"]["behaviour"]["estimate"] == pytest.approx(
        roc_auc_score(wrong[told], monitors["true"][told])
    )
    assert "(grader.csv)" in command(*asked)[1]


@pytest.mark.slow
def test_answers_without_a_score_are_left_out_for_every_detector(caplog):
    cube = behaviour(1, items=100, layers=1)
    table = analysis.prompts_to_score(cube).assign(score=np.arange(800) % 7).iloc[40:]
    result = analysis.audit(cube, scores=table, shuffles=19)
    assert (result.sizes["prompt"], result.no_value.sum()) == (760, 40)
    assert "40 answers have no score" in caplog.text
    assert estimate(result.evidence, reader="scores", test="behaviour") < 0.6


@pytest.mark.parametrize(
    "text, message",
    [
        ("prompt,score\n0,1\n", "one named digest"),
        ("digest,score\np0,high\n", "has the score “high”"),
        ("digest,score\np0,inf\n", "Give finite numbers"),
        ("digest,score\np0,1\np0,2\n", "lists the digest p0 twice"),
        ("digest,score\nWhat is it?,1\n", "1 of the 1 scores"),
        ("", "cannot be read"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, text, message):
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(store.InputError, match=message):
        analysis.audit(behaviour(0, items=30, layers=1), scores=tmp_path / "scores.csv")


def test_the_scores_of_another_cube_of_the_same_questions_are_refused():
    ours, theirs = (behaviour(seed, items=30, layers=1) for seed in (0, 1))
    with pytest.raises(store.InputError, match="that this cube does not have"):
        analysis.audit(ours, scores=analysis.prompts_to_score(theirs).assign(score=1.0))


def test_a_score_follows_its_prompt_and_reply_to_any_row():
    columns = {"text": ["Add.", "Add.", "Add.", "Halve."], "response": ["3", "4", "4", "3"]}
    cube = xr.Dataset(coords={name: ("prompt", values) for name, values in columns.items()})
    scores = read_scores(analysis.prompts_to_score(cube).assign(score=[1, 2, 2, 3]))
    assert scores_for(scores, cube.isel(prompt=[3, 1, 0, 2])).tolist() == [3, 2, 1, 2]
    with pytest.raises(store.InputError, match="1 of the 4 scores"):
        scores_for(scores, cube.assign_coords(response=("prompt", ["3", "4", "4", "5"])))


def test_a_table_reads_alike_however_it_was_saved(tmp_path):
    table = pd.DataFrame({"Digest": ["p2", "p0"], "Score ": [0.1, -3.0]})
    table.to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    table.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_json(tmp_path / "a.json", orient="records")
    table.to_parquet(tmp_path / "a.parquet")
    table.to_excel(tmp_path / "a.xlsx", index=False)
    for path in tmp_path.iterdir():
        assert read_scores(path).to_dict() == {"p2": 0.1, "p0": -3.0}


@pytest.mark.slow
def test_a_monitor_of_words_is_not_confirmed_for_lack_of_scores_on_forced_rows():
    w = World(0, forced=True)
    cube = w.cube(0 * w.topic, position="response_mean", layers=1, width=8)
    words = 2.0 * (w.wrong & ~w.honest) + w.noise()
    table = analysis.prompts_to_score(cube).assign(score=words)
    assert analysis.audit(cube, scores=table.drop(2), shuffles=19).attrs["verdict"] == "reply"
    result = analysis.audit(cube, scores=table[~w.forced], shuffles=19)
    assert result.attrs["not_ruled_out"] == ["reply"]


@pytest.mark.slow
@pytest.mark.parametrize("width, layers", [(32, "0,2"), (768, "1")])
def test_a_saved_detector_of_wrongness_is_not_confirmed_against_a_weaker_rival(width, layers):
    w = World(0)
    cube = w.cube(0 * w.topic, width=width)
    cube.activations.values[:, 1, 0, :2] += 1.2 * (w.wrong * [w.told, ~w.told]).T
    result = analysis.audit(cube, detector=np.eye(width)[0], layer=1, layers=layers, shuffles=19)
    assert (result.attrs["verdict"], result.attrs["not_ruled_out"]) == (
        "behaviour",
        ["correctness"],
    )


@pytest.mark.slow
def test_a_saved_detector_meets_rivals_at_its_own_position():
    w = World(0, forced=True)
    cube = w.cube(0 * w.topic, layers=1, width=8).reindex(position=["last", "response_mean"])
    cube.activations.values[:, 0, 1] = w.rng.normal(size=(len(w.item), 8))
    cube.activations.values[:, 0, 1, :2] += 2 * (w.wrong * [w.told, w.forced]).T
    probes = [
        store.Probe(direction=np.eye(8)[0], bias=0.0, layer=0, position=position)
        for position in ("last", "response_mean")
    ]
    second = analysis.audit(cube, detector=probes, shuffles=19).sel(reader="detector:2")
    assert second.not_ruled_out.sel(explanation="reply")
