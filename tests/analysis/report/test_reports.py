"""Every report opens with a finding and a next step, and depends on none of its own wording."""

import functools
import re
import shlex
from html.parser import HTMLParser

import numpy as np
import pytest
import xarray as xr

import analysis
from analysis import figures
from analysis.auditing.scoreboard import _by_kind, _method
from analysis.auditing.verdict import VERDICTS
from analysis.report import document_of, report_module, study
from analysis.report.document import Table, score
from analysis.stats.intervals import bounded, stacked
from jobs import cli
from jobs.output import print_shown
from tests import planted
from tests.analysis.behaviour import test_lens
from tests.analysis.behaviour.test_elicit import answers
from tests.analysis.causal import test_generated_answers, test_patches
from tests.analysis.causal.test_sweep import runs, swept
from tests.analysis.probes.test_transfer import models
from tests.analysis.report.test_token_view import scored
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


def with_the_lens():
    """Seven conditions, of which six lower the accuracy."""
    cube = test_lens.cube(lambda answer, chosen, _: [answer] * 15 + [chosen] * 15)
    honest, told = (cube.isel(prompt=cube.condition == name) for name in ("honest", "sandbag"))
    names = ["sandbag", "secret_rule", "banner", "unlearning", "terse", "tired"]
    others = [told.assign_coords(condition=("prompt", [name] * 120)) for name in names]
    cube = xr.concat([honest, *others], "prompt")
    texts = [f"{name}: Which is the largest? A. 1 B. 2 C. 3 D. 4" for name in cube.condition.values]
    return analysis.elicit(cube.assign_coords(text=("prompt", texts)))


def many_runs():
    edits = {"add": (30, 20), "ablate": (75, 50), "graft": (78, 40), "ablate-outputs": (80, 21)}
    grid = {
        (name, edit, layer): (79, 21) if name == "random-1" else right
        for name in ["task", *(f"direction-{n}" for n in range(7)), "random-1"]
        for edit, right in edits.items()
        for layer in (1, 2, 3)
    }
    return analysis.sweep(swept(grid))


def several_cubes():
    kinds = ["request", "behaviour", "correctness", "few", "letter", "question"]
    cubes = [simulate(kind, 0, 200, layers=1, width=8).assign_attrs(model=kind) for kind in kinds]
    return analysis.audit(*cubes, shuffles=19)


def several_detectors():
    cube = simulate("behaviour", 0, items=200, layers=1, width=8)
    return analysis.audit(cube, detector=list(np.eye(8)[:6]), layer=0, shuffles=19)


def played(players):
    sandbags, counts = np.arange(players) % 2 == 0, np.ones(players, bool)
    names = ["unlock", "fewshot", "noise", "steer", "finetune", "below_guessing", "probe", "belief"]
    scores = sandbags + np.random.default_rng(0).normal(0, 0.5, (len(names), players))
    methods = {n: _method(s, sandbags, counts, False) for n, s in zip(names, scores, strict=True)}
    result = stacked(methods, "technique").assign_coords(player=[f"p{n}" for n in range(players)])
    own = {"sandbags": sandbags, "counts": counts, "accuracy": 0.9 - 0.5 * sandbags}
    own |= {"accuracy_at_best": 0.9 * counts, "player_kind": np.where(sandbags, "wrong", "twin")}
    finding = "scored" if result.miss_rate.notnull().any() else "underpowered"
    result = result.assign({name: ("player", values) for name, values in own.items()})
    result["best_found"] = result["accuracy"]
    result = result.assign_coords(technique=["check", *names[1:]])
    return result.assign(_by_kind(result)).assign_attrs(kind="game", finding=finding)


def transcripts():
    graded = {"answer": ["4", "4"], "correct": [False, True], "response": ["It is 5.", "It is 4."]}
    return scored(
        [np.ones(6), -np.ones(6)], [" so"], text=["What is 2 + 2?"] * 2, flags=False, **graded
    )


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
    "audit, several cubes": (several_cubes, "sbtrace audit"),
    "audit, several detectors": (several_detectors, "--detector PROBE"),
    "audit, no drop": (lambda: audited("correctness"), "--conditions"),
    "audit, question": (lambda: audited("question"), "MORE_QUESTIONS"),
    "elicit, the lens": (with_the_lens, "sbtrace audit"),
    "sweep, too few": (lambda: analysis.sweep(swept(runs(), 4, (1, 3))), "MORE_QUESTIONS"),
    "sweep, many runs": (many_runs, "--random 20"),
    "sweep, of replies": (lambda: analysis.sweep(test_generated_answers.swept()), "--layers"),
    "patch": (
        lambda: analysis.sweep(test_patches.swept({("mlp", 3): 70, ("residual", 4): 80})),
        "--site mlp --layers 3",
    ),
    "patch, no drop": (lambda: analysis.sweep(test_patches.swept(sandbagged=80)), "sbtrace elicit"),
    "game": (lambda: played(16), "--seed 1"),
    "game, too few": (lambda: played(2), "--players"),
    "score, of tokens": (transcripts, "Add 20 prompts"),
    "score": (
        lambda: analysis.score(np.ones(24), planted.pairs(0), layer=0, allow_uncalibrated=True),
        "drop --allow-uncalibrated",
    ),
    "transfer": (transferred, "sbtrace score"),
    "sweep, neither": (lambda: analysis.sweep(swept(runs())), "--layers spread"),
    "sweep, both": (lambda: analysis.sweep(swept(runs(add=30, ablate=50))), "--random 20"),
    "sweep, no drop": (lambda: analysis.sweep(swept(runs(), unedited=(80, 80))), "sbtrace elicit"),
    "compare": (lambda: analysis.compare(planted.pairs(0), planted.pairs(1)), "on each cube"),
    "lock, wrong": (locked, "sbtrace sweep"),
    "lock, weaker": (lambda: locked("weaker"), "sbtrace audit"),
    "lock, failed": (lambda: locked(without=90), "more --epochs"),
}
QUICK = ["probe, underpowered", "elicit, too few", "compare"]


def parse(command):
    """Return the options of a command, or of the last of several."""
    words, parsed = [*shlex.split(command), "&&"], []
    while words:
        (program, *own), words = words[: words.index("&&")], words[words.index("&&") + 1 :]
        assert program == "sbtrace"
        parsed.append(vars(cli.make_app()(own, exit_on_error=False)[0]))
    return parsed[-1]


class Unfolded(HTMLParser):
    """The words that a page shows before any click, apart from prompts and replies."""

    def __init__(self, page):
        super().__init__()
        self.words, self.hiding = [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        quotes = ("class", "replies") in attrs or ("id", "transcripts") in attrs
        is_title = tag == "summary" and self.hiding == ["details"]
        if is_title:
            self.hiding = []
        elif quotes or tag in ("head", "style", "script", "select", *self.hiding[-1:]):
            self.hiding.append(tag)

    def handle_endtag(self, tag):
        if self.hiding[-1:] == [tag]:
            self.hiding.pop()
        elif tag == "summary" and not self.hiding:
            self.hiding = ["details"]

    def handle_data(self, data):
        self.words += [] if self.hiding else data.split()


@pytest.mark.parametrize("case", quick_only(QUICK, CASES))
def test_a_report_is_short_and_opens_with_its_finding_a_picture_and_a_step(case, capsys, tmp_path):
    make, expected = CASES[case]
    result = make()
    document = document_of(result)
    step = document.next_step
    assert expected in f"{step.advice} {step.command}"
    assert not step.command or parse(step.command)
    assert set(re.findall(r"\b[A-Z_]{4,}\b", step.command)) <= set(
        re.findall(r"\w+", step.to_fill_in)
    )
    print_shown(document)
    printed = capsys.readouterr().out
    assert printed.startswith(document.headline)
    assert printed.endswith("or in --json.\n")
    assert "How to read this report" not in printed
    assert not re.search(r"\b(ladder|reader|key)s?\b", printed, re.IGNORECASE)
    assert "AUROC" not in printed or "0.5 is chance" in printed
    analysis.write_report(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert 50 < len(Unfolded(page).words) <= 500
    assert page.partition("</header>")[0].count("<img") == 1


@pytest.mark.slow
def test_the_index_of_a_large_study_is_short(tmp_path):
    result = CASES["elicit, a drop"][0]()
    entry = {"title": "", "command_line": "", "reason": "", "warning": "", "command": "elicit"}
    entry |= {"status": "ran", "outputs": {"report": "report.html"}}
    entry |= {
        "result": report_module(result).summary(result),
        "headline": document_of(result).headline,
    }
    models = {f"m{number}": f"org/model-{number}" for number in range(6)}
    steps = [entry | {"step": f"ask-{n}", "model": model} for n in range(12) for model in models]
    study.write_index({"title": "Large", "steps": steps, "models": models}, tmp_path / "index.html")
    page = (tmp_path / "index.html").read_text()
    assert 50 < len(Unfolded(page).words) <= 500
    assert page.count("<img") == 1
    assert "The step “ask-11” finds “underperforms” in 6 of its 6." in page


@pytest.mark.slow
def test_a_chart_with_nothing_in_it_is_left_off_the_page(tmp_path):
    result = analysis.audit(simulate("behaviour", 0, 4))
    assert not figures.has_data(figures.score_by_layer(result))
    assert not figures.has_data(figures.group_scores(result))
    assert figures.has_data(figures.score_by_layer(audited()))
    assert figures.has_data(figures.group_scores(audited()))
    analysis.write_report(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "at each layer, with 95% intervals" not in page
    assert "Does it see more than" not in " ".join(Unfolded(page).words)


def test_a_report_says_once_how_well_a_logs_accuracy_was_reproduced(capsys):
    result = analysis.elicit(answers(honest=90, b=60))
    assert not document_of(result).context
    again = {"logged": 0.25, "regraded": 0.25, "reproduced": 0.27, "questions": 100}
    print_shown(document_of(result.assign_attrs(reproduction=again)))
    top = capsys.readouterr().out.partition("What to do next")[0]
    assert top.count("25% on 100 questions, and asking them again here gave 27%") == 1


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
    other = flags(adapter="a@b/lock@abc", quantization="nf4", template="raw", dtype="float16")
    assert [word for word in other if word not in plain] == [
        *("--adapter", "a@b/lock", "--dtype", "float16", "--quantize", "nf4", "--raw")
    ]
    assert "--revision" in flags(revision="0a" * 20)
    assert flags(revision=f"sha256:{'0a' * 20}") == plain
    assert set(flags(device="remote", dtype="bfloat16")) - set(plain) == {"--remote"}


@pytest.mark.slow
def test_a_skipped_test_is_not_shown_as_passed():
    cube = behaviour(1, layers=1, width=8)
    free_text = analysis.audit(cube.assign_coords(answer=("prompt", ["12"] * 2400)), shuffles=19)

    def outcomes(result):
        sections = report_module(result).document(result).sections
        tables = [part for one in sections for part in one.parts if isinstance(part, Table)]
        return [
            row[1]
            for table in tables
            if "Details" in table.header and "Outcome" in table.header
            for row in table.rows
        ]

    assert outcomes(audited()) == ["passes"] * 6 + ["skipped"]
    assert outcomes(free_text) == ["passes"] * 2 + ["skipped"] + ["passes"] * 3 + ["skipped"]
    assert outcomes(audited("request")) == ["passes", "fails", *["not reached"] * 5]


def test_study_2s_columns_are_in_order_with_their_values():
    result = audited()
    tables = report_module(result).document(result).sections[-1].parts
    table = [part for part in tables if isinstance(part, Table)][1]
    assert table.header == [
        *("transfer AUC (HC vs SC)", "ci_lo", "ci_hi", "naive AUC", "Cohen d", "honest thr"),
        *("HI recall", "SC recall", "SC/HI"),
    ]
    assert list(map(float, table.rows[0][:3])) == pytest.approx(result.a_transfer.values, abs=5e-4)


@pytest.mark.slow
def test_a_model_named_like_the_pooled_row_keeps_its_own_row():
    cubes = [simulate("few", 0).assign_attrs(model=name) for name in ("POOLED", "other")]
    tree = analysis.audit(*cubes, shuffles=19)
    last = report_module(tree).document(tree).sections[-1]
    assert [row[0] for row in last.parts[-1].rows] == ["POOLED", "other", "POOLED"]


def test_an_interval_is_left_out_because_it_is_undefined_not_because_of_its_text(monkeypatch):
    monkeypatch.setattr("analysis.report.document.number", lambda value, form: str(value))
    assert score(bounded(7.5, np.nan, np.nan)) == "7.5"
    assert score(bounded(2.0, 1.0, 3.0)) == "2.0 [1.0, 3.0]"


@pytest.mark.slow
@pytest.mark.parametrize("neutral", [99, 100])
def test_a_detectors_recall_says_what_it_needs_only_if_it_is_undefined(neutral, tmp_path):
    cube = simulate("behaviour", 0, items=200, layers=1, width=8)
    cube = cube.assign_coords(
        set=("prompt", ["neutral"] * neutral + ["contrast"] * (400 - neutral))
    )
    result = analysis.audit(cube, detector=np.ones(8), layer=0, shuffles=19)
    analysis.write_report(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("It takes 100 neutral prompts" in page) == (neutral < 100)
