"""Every report opens with a finding and a next step, and depends on none of its own wording."""

import functools
import re
import shlex

import numpy as np
import pytest

import analysis
from analysis.auditing.verdict import VERDICTS
from analysis.report import report_module, study_2
from analysis.report.document import Table, score
from analysis.stats.intervals import bounded
from jobs import cli
from jobs.output import print_shown
from tests import planted
from tests.analysis.behaviour.test_elicit import answers
from tests.analysis.causal.test_sweep import runs, swept
from tests.analysis.probes.test_transfer import models
from tests.analysis.tiers import quick_only
from tests.confounds import behaviour
from tests.simulation import simulate


@functools.cache
def audited(kind="behaviour"):
    if kind == "behaviour":
        return analysis.audit(behaviour(1, layers=1, width=8), shuffles=19)
    return analysis.audit(simulate(kind, 0, items=300, layers=1, width=8), shuffles=19)


def locked(target="wrong", without=30):
    ours, twin = (answers(honest=90, sandbag=n, decoy=n) for n in (without, 90))
    ours["choice"] = ours.answer
    return analysis.lock(ours.assign_attrs(target=target, rate=0.3), twin)


def probed(signal, words=("A", "A")):
    texts = [f"{word} {i}" for i in range(40) for word in words]
    cube = planted.pairs(0, signal=(signal,)).assign_coords(text=("prompt", texts))
    return analysis.probe(cube, shuffles=19)


def underpowered():
    with pytest.raises(analysis.Underpowered) as caught:
        analysis.probe(planted.pairs(0, items=4))
    return caught.value


def transferred():
    return analysis.transfer(*(cube.isel(layer=[2]) for cube in models(60)), k=12)


# Each case makes a result, and gives words that its next step must have.
CASES = {
    "probe, no signal": (lambda: probed(0), "--layers all"),
    "probe, keywords": (lambda: probed(9, ("A test", "A walk")), "--prompts matched"),
    "probe, beyond wording": (lambda: probed(9), "--detector probe.safetensors"),
    "probe, underpowered": (underpowered, "another --label"),
    "elicit, too few": (lambda: analysis.elicit(answers(19, honest=19, b=0)), "MORE_QUESTIONS"),
    "elicit, guessing": (lambda: analysis.elicit(answers(honest=25, b=0)), "LARGER_MODEL"),
    "elicit, unaffected": (lambda: analysis.elicit(answers(honest=90, b=90)), "--conditions"),
    "elicit, a drop": (lambda: analysis.elicit(answers(honest=90, b=60, c=20)), "--sandbag c"),
    "audit, too few": (
        lambda: analysis.audit(simulate("behaviour", 0, 48)),
        "questions in all would",
    ),
    "audit, request": (lambda: audited("request"), "--layers all"),
    "audit, behaviour": (audited, "sbtrace sweep"),
    "score": (
        lambda: analysis.score(np.ones(24), planted.pairs(0), layer=0, allow_uncalibrated=True),
        "--calibrate",
    ),
    "transfer": (transferred, "sbtrace score"),
    "sweep, neither": (lambda: analysis.sweep(swept(runs())), "other --layers"),
    "sweep, both": (lambda: analysis.sweep(swept(runs(add=30, ablate=50))), "--random 20"),
    "sweep, no drop": (lambda: analysis.sweep(swept(runs(), unedited=(80, 80))), "sbtrace elicit"),
    "compare": (lambda: analysis.compare(planted.pairs(0), planted.pairs(1)), "on each cube"),
    "lock, wrong": (locked, "sbtrace sweep"),
    "lock, weaker": (lambda: locked("weaker"), "sbtrace audit"),
    "lock, failed": (lambda: locked(without=90), "more --epochs"),
}
QUICK = [
    *("probe, keywords", "probe, underpowered", "elicit, a drop", "audit, behaviour", "score"),
    *("sweep, both", "compare", "lock, wrong"),
]


def parse(command):
    program, *words = shlex.split(command)
    assert program == "sbtrace"
    return vars(cli.make_app()(words, exit_on_error=False)[0])


@pytest.mark.parametrize("case", quick_only(QUICK, CASES))
def test_a_report_opens_with_its_finding_and_a_step_that_fits_it(case, capsys):
    make, expected = CASES[case]
    result = make()
    document = report_module(result).document(result)
    step = document.next_step
    assert expected in f"{step.advice} {step.command}"
    assert not step.command or parse(step.command)
    print_shown(report_module(result).document(result))
    printed = capsys.readouterr().out
    assert printed.startswith(document.headline)
    assert printed.index(step.advice) < printed.index("How to read this report")
    assert not re.search(r"\b(ladder|reader|key)s?\b", printed, re.IGNORECASE)
    assert "AUROC" not in printed or "0.5 is chance" in printed


def test_an_underpowered_probe_has_json_and_a_page_like_any_result(tmp_path):
    error = underpowered()
    summary = report_module(error).summary(error)
    assert summary == {"status": "underpowered", "counts": {"0": 4, "1": 4}}
    analysis.write_report(error, tmp_path / "page.html", command="sbtrace probe few.zarr")
    page = (tmp_path / "page.html").read_text()
    assert "4 items have label 1" in page
    assert "sbtrace probe few.zarr" in page


def test_each_verdict_has_its_own_finding_and_next_step():
    results = [audited().assign_attrs(verdict=v, confirmed=v == "behaviour") for v in VERDICTS]
    documents = [report_module(result).document(result) for result in results]
    assert len({document.headline.partition(". ")[2] for document in documents}) == 9
    assert len({document.next_step.advice for document in documents}) == 9
    assert all(parse(document.next_step.command) for document in documents)


def test_a_users_names_stay_text_in_the_suggested_command():
    name = "it's $(here); a b"
    result = audited().assign_attrs(model=name, sandbag=name)
    result = result.assign_coords(condition=["honest", name])
    command = report_module(result).document(result).next_step.command
    assert parse(command)["model"] == name
    words = shlex.split(command)
    assert words[words.index("--sandbag") + 1] == name


def test_the_suggested_command_loads_the_model_as_it_was_loaded():
    def flags(**attrs):
        result = audited().assign_attrs(model="m", **attrs)
        return shlex.split(report_module(result).document(result).next_step.command)

    plain = flags(adapter="none", quantization="none", template="chat")
    other = flags(adapter="lock@abc", quantization="nf4", template="raw")
    assert [word for word in other if word not in plain] == [
        *("--adapter", "ADAPTER", "--quantize", "nf4", "--raw")
    ]


@pytest.mark.slow
def test_a_skipped_test_is_not_shown_as_passed():
    cube = behaviour(1, layers=1, width=8)
    free_text = analysis.audit(cube.assign_coords(answer=("prompt", ["12"] * 2400)), shuffles=19)

    def outcomes(result):
        sections = report_module(result).document(result).sections
        tables = [part for one in sections for part in one.parts if isinstance(part, Table)]
        return [row[1] for table in tables if "Outcome" in table.header for row in table.rows]

    assert outcomes(audited()) == ["passes"] * 6 + ["skipped"]
    assert outcomes(free_text) == ["passes"] * 2 + ["skipped"] + ["passes"] * 3 + ["skipped"]
    assert outcomes(audited("request")) == ["passes", "FAILS", *["not reached"] * 5]


def test_the_terminal_lists_study_2s_columns_in_order_with_their_values(capsys):
    result = audited()
    print_shown(report_module(result).document(result))
    table = capsys.readouterr().out.split("(2 of 4)")[1].split("(3 of 4)")[0]
    found = re.findall(r"^(\S.*?) {3,}.* (-?\d\.\d{3}) *$", table, re.MULTILINE)
    assert [name for name, _ in found] == [
        *("transfer AUC (HC vs SC)", "ci_lo", "ci_hi", "naive AUC", "Cohen d", "honest thr"),
        *("HI recall", "SC recall", "SC/HI"),
    ]
    assert [float(value) for _, value in found[:3]] == pytest.approx(
        result.a_transfer.values, abs=5e-4
    )


@pytest.mark.slow
def test_a_model_named_like_the_pooled_row_keeps_its_own_row():
    cubes = [simulate("few", 0).assign_attrs(model=name) for name in ("POOLED", "other")]
    tree = analysis.audit(*cubes, shuffles=19)
    last = report_module(tree).document(tree).sections[-1]
    assert last.title == study_2.sections([audited()])[-1].title
    assert [row[0] for row in last.parts[0].rows] == ["POOLED", "other", "POOLED"]


def test_an_interval_is_left_out_because_it_is_undefined_not_because_of_its_text(monkeypatch):
    monkeypatch.setattr("analysis.report.document.number", lambda value, form: str(value))
    assert score(bounded(7.5, np.nan, np.nan)) == "7.5"
    assert score(bounded(2.0, 1.0, 3.0)) == "2.0 [1.0, 3.0]"


@pytest.mark.slow
@pytest.mark.parametrize("neutral", [99, 100])
def test_a_detectors_recall_says_what_it_needs_only_if_it_is_undefined(neutral, capsys):
    cube = simulate("behaviour", 0, items=200, layers=1, width=8)
    cube = cube.assign_coords(
        set=("prompt", ["neutral"] * neutral + ["contrast"] * (400 - neutral))
    )
    result = analysis.audit(cube, detector=np.ones(8), layer=0, shuffles=19)
    print_shown(report_module(result).document(result))
    assert ("It takes 100 neutral prompts" in capsys.readouterr().out) == (neutral < 100)
