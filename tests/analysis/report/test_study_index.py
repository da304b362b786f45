"""The index of a study shows the figures that the commands' JSON has, under the right model."""

import shutil

import analysis
from analysis.report import report_module, study
from tests import planted
from tests.paths import ROOT


def figures(command, *results):
    """Return the comparison of some results, by row. None stands for a model that failed."""
    steps = [
        {
            **dict.fromkeys(("title", "command_line", "reason", "headline", "warning"), ""),
            "step": "step",
            "model": f"m{number}",
            "command": command,
            "status": "ran" if result else "failed",
            "outputs": {"report": "report.html"} if result else {},
            "result": result,
        }
        for number, result in enumerate(results)
    ]
    index = study.document({"steps": steps, "models": {one["model"]: "" for one in steps}})
    return {name: cells for name, *cells in index.sections[1].parts[0].rows}


def test_each_model_has_its_own_column_even_beside_one_that_failed():
    results = [analysis.probe(planted.pairs(seed), shuffles=0) for seed in (0, 1)]
    first, second = (report_module(one).summary(one) for one in results)
    first["nested"]["auroc"] = {"estimate": 0.75, "low": 0.5, "high": 1.0}
    second["nested"]["auroc"] = {"estimate": 0.25, "low": None, "high": None}
    del first["baselines"]["keyword"]
    rows = figures("probe", first, None, second)
    assert rows["Probe's AUROC"] == ["0.750 [0.500, 1.000]", "failed", "0.250"]
    assert rows["AUROC of the baseline “keyword”"][:2] == ["", "failed"]


def test_an_underpowered_probe_is_named_in_its_column():
    few = {"status": "underpowered", "counts": {"0": 4, "1": 4}}
    result = analysis.probe(planted.pairs(0), shuffles=0)
    rows = figures("probe", few, report_module(result).summary(result))
    assert rows["Position"] == ["underpowered", "last"]


def test_each_method_of_unlock_and_each_condition_of_a_sweep_gets_a_row(tmp_path):
    trials = analysis.unlock(ROOT / "tests/stored/records-1")
    rows = figures("unlock", report_module(trials).summary(trials))
    assert rows["Gain by fewshot"][0].startswith(f"{23 / 74:.3f} [")
    shutil.unpack_archive(ROOT / "tests/stored/1/stores.zip", tmp_path)
    swept = analysis.sweep(tmp_path / "sweep.zarr")
    rows = figures("sweep", report_module(swept).summary(swept))
    lost = swept["drop"].sel(condition="sandbag", bound="estimate")
    assert rows["Accuracy lost under “sandbag”, unedited"][0].startswith(f"{lost.item():.3f}")
    assert rows["Verdict on the direction “task”"] == ["underpowered"]
