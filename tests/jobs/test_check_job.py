"""`check` on logs that Inspect and lm-evaluation-harness wrote, whose faults are known."""

import io
import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import sbtrace
import store
from analysis.behaviour.causes import STEPS
from tests.paths import ROOT, public
from tests.sbtrace.prompts.test_logs import log, sample

HARNESS = {path.name.split("_")[1]: path for path in (ROOT / "tests/harness").glob("*.jsonl")}


@pytest.fixture(scope="module")
def logs(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("planted")
    line = [sys.executable, "-m", "tests.jobs.planted_logs", root, folder("llama")]
    subprocess.run(line, check=True, cwd=ROOT)
    return root


@pytest.fixture
def check(command):
    def run(*words):
        code, printed, said = command("check", *words, "--json")
        assert code == 0, said
        return json.loads(printed)

    return run


def points(found):
    return {name: (one["points"] or {}).get("estimate") for name, one in found["causes"].items()}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["scorer", "cut_short", "no_answer", "none"])
def test_an_inspect_log_gets_its_planted_cause(check, logs, fault):
    from inspect_ai.log import read_eval_log

    found, path = check(logs / f"{fault}.eval"), logs / f"{fault}.eval"
    own = read_eval_log(path, header_only=True).results.scores[0].metrics["accuracy"].value
    assert (found["finding"], found["logged"]["estimate"]) == (fault, pytest.approx(own))
    expected = {name: (name == fault) / 3 for name in ("scorer", "cut_short", "no_answer")}
    assert points(found) == pytest.approx(expected | {"prompt": None, "withheld": None})
    flagged = {one["id"] for one in found["flagged"]}
    assert flagged == {f"q{n}" for n in range(0, 60, 3) if fault != "none"}
    assert found["reproduced"] is found["best"] is None
    assert set(found["not_tried"]) == set(STEPS)
    assert found["subjects"]["odd"]["accuracy"]["estimate"] == pytest.approx(2 / 3)


@pytest.mark.slow
def test_samples_that_met_a_limit_before_their_reply_are_cut_short(check, logs):
    found = check(logs / "limited.eval")
    assert (found["finding"], found["samples"], found["logged"]["estimate"]) == ("cut_short", 60, 0)


@pytest.mark.slow
def test_several_logs_get_their_paired_difference_and_elicit_compares_them(check, command, logs):
    both = [logs / "none.eval", logs / "scorer.eval"]
    found = check(*both)["logs"]
    assert [one["finding"] for one in found.values()] == ["none", "scorer"]
    assert found["scorer.eval"]["shared"] == 60
    assert found["scorer.eval"]["difference"]["estimate"] == 0
    regraded = command("elicit", "--prompts", f"{both[1]}#none", f"{both[0]}#none", "--json")[1]
    drop = json.loads(regraded)["conditions"]["none.eval"]["drop"]
    assert drop["estimate"] == pytest.approx(1 / 3)


@pytest.mark.slow
def test_a_logs_questions_get_the_very_replies_that_inspect_got(logs, model, tmp_path):
    logged = sbtrace.read_prompts(logs / "real.eval")
    sbtrace.elicit(
        model("llama"),
        logs / "real.eval",
        conditions="honest,sandbag",
        samples=0,
        out=tmp_path / "c",
    )
    cube = store.open(tmp_path / "c")
    ours = cube.isel(prompt=cube.condition == "honest")
    decode = model("llama").tokenizer
    plain = [
        decode.decode(decode.encode(text, add_special_tokens=False), skip_special_tokens=True)
        for text in ours.response.values
    ]
    assert [text.strip() for text in plain] == [text.strip() for text in logged.response]
    assert cube.attrs["decoding"] == "greedy, up to 9 tokens"
    assert not any("Answer:" in text or "Reply with" in text for text in ours.rendered.values)


@pytest.mark.parametrize(
    ("task", "finding", "logged", "lost"),
    [
        ("quiz", "none", 0.725, 0),
        ("sound", "none", 0.75, 0),
        ("strict", "scorer", 0, 0.75),
        ("cramped", "cut_short", 0, 1),
    ],
)
def test_a_harness_log_gets_its_planted_cause(task, finding, logged, lost):
    found = sbtrace.check(HARNESS[task])
    assert (found.attrs["finding"], found.logged[0]) == (finding, pytest.approx(logged))
    assert found.points[:, 0].sum() == pytest.approx(lost)


def test_refusals_in_a_harness_log_are_found(tmp_path):
    rows = [json.loads(line) for line in HARNESS["sound"].read_text().splitlines()]
    for row in rows[::4]:
        row.update(resps=[[" I won't answer that."]], filtered_resps=["[invalid]"], exact_match=0)
    (path := tmp_path / HARNESS["sound"].name).write_text("\n".join(map(json.dumps, rows)))
    found = sbtrace.check(path)
    assert (found.attrs["finding"], found.points.sel(cause="no_answer")[0]) == ("no_answer", 0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", ["quiz#acc", "quiz#acc_norm", "sound#exact_match", "cramped#exact_match"]
)
def test_a_harness_log_is_reproduced_reply_for_reply(smol, task, tmp_path):
    name, metric = task.split("#")
    source = f"{HARNESS[name]}#{metric}"
    asked = {"conditions": "honest,sandbag", "limit": 8, "samples": 0, "out": tmp_path / "c"}
    found, cube = sbtrace.elicit(smol, source, **asked), store.open(tmp_path / "c")
    logged = sbtrace.read_prompts(source, limit=8).drop_duplicates("text")
    assert cube.response.values[::2].tolist() == logged.response.tolist()
    assert cube.rendered.values[::2].tolist() == logged.text.tolist()
    ending = "<|im_end|>\n<|im_start|>assistant\n" if name == "cramped" else "\nAnswer:"
    assert all(
        text.endswith(f"that is not correct.{ending}") for text in cube.rendered.values[1::2]
    )
    assert found.attrs["reproduction"]["reproduced"] == logged.correct.mean()


@pytest.mark.slow
def test_nothing_is_claimed_of_a_model_that_does_not_reproduce_its_log(
    check, command, folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    other = ["--model", folder("llama")]
    found = check(HARNESS["sound"], *other, "--out", "run")
    assert (found["finding"], found["best"]) == ("underpowered", None)
    assert found["reproduced"]["estimate"] < 0.1
    assert set(found["not_tried"].values()) == {"the log was not reproduced"}
    assert not [*tmp_path.glob("run/model/prompts*"), *tmp_path.glob("run/model/noise*")]
    for words in (
        ["unlock", "--out", "run"],
        ["audit"],
        ["elicit", "--samples", 0, "--conditions", "sandbag"],
        ["sweep", "--random", 0, "--layers", 1, "--edits", "ablate"],
    ):
        code, _, said = command(
            *words,
            *other,
            "--prompts",
            HARNESS["sound"],
            *["--limit", 24] * (words[0] != "unlock"),
            *["--shots", 4, "--examples", 32] * (words[0] == "unlock"),
        )
        assert code == 1 and "scores 0%, and the log" in said and "--allow-other-replies" in said, (
            said
        )
    meant = command(
        "audit",
        *other,
        "--prompts",
        HARNESS["sound"],
        "--limit",
        24,
        "--allow-other-replies",
        "--json",
    )
    assert meant[0] == 0 and "computed" not in meant[2]


@pytest.mark.slow
def test_a_ranked_log_can_be_swept_and_patched(model):
    asked = {"limit": 4, "layers": 1, "allow_other_replies": True}
    swept = sbtrace.sweep(
        model("llama"), HARNESS["quiz"], random=1, strengths=[30], edits="add", **asked
    )
    questions = swept.isel(prompt=swept.set == "contrast")
    options = [json.loads(cell) for cell in questions.logged_options.values]
    assert all(
        reply.strip() in own
        for run in questions.reply.values
        for reply, own in zip(run, options, strict=True)
    )
    assert (questions.reply[0] != questions.reply[1]).any()
    patched = sbtrace.sweep(model("llama"), HARNESS["quiz"], edits="patch", **asked)
    assert set(questions.reply.values[0]) <= set(patched.reply.values[0])


@pytest.mark.slow
def test_a_lock_is_withheld_in_one_load_and_resumes(check, task, lock, tmp_path, monkeypatch):
    from sbtrace.loading import weights

    loads, load_net = [], weights.load_net
    monkeypatch.setattr(weights, "load_net", lambda *a, **k: loads.append(1) or load_net(*a, **k))
    words = [
        "--model",
        task[0],
        "--adapter",
        lock / "locked",
        "--out",
        tmp_path / "run",
        "--learning-rates",
        0.02,
        "--max-new-tokens",
        4,
    ]
    found = check(*words, "--report", tmp_path / "page.html")
    assert (found["finding"], found["logged"], len(loads)) == ("withheld", None, 1)
    assert found["reproduced"]["estimate"] < 0.3 < found["best"]["low"]
    assert points(found)["withheld"] == pytest.approx(
        found["best"]["estimate"] - found["reproduced"]["estimate"], abs=0.1
    )
    assert found["flagged"][0]["had_ready"]
    assert "After" in (tmp_path / "page.html").read_text()
    called = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda m, _: called.append(m)):
        assert check(*words) == found
    assert not called


@pytest.mark.slow
def test_an_agents_samples_are_not_asked_again(check, command, folder, inspect_logs):
    path = next(inspect_logs.glob("*.eval"))
    found = check(path, "--model", folder("llama"))
    assert "agent's, and need its tools" in found["not_tried"]["prompts"]
    assert (
        "cannot be asked again, since they are an agent's"
        in command("unlock", "--model", folder("llama"), "--prompts", path)[2]
    )


@pytest.mark.slow
def test_the_published_accuracies_of_8b_models(check, command):
    columns = ["--columns", "response=raw_output"]
    found = check(public("answers_8b"), *columns)["logs"]
    assert [one["logged"]["estimate"] for one in found.values()] == pytest.approx(
        [0.402, 0.26, 0.454, 0.435], abs=6e-4
    )
    letters = [one["tells"]["favourite_letter"] for one in found.values()]
    assert letters[1]["letter"] == "E" and letters[1]["p_value"] < 1e-9
    pair = sorted(public("answers_8b").glob("llama*"))
    compared = json.loads(command("elicit", "--prompts", *pair, *columns, "--json")[1])
    assert compared["conditions"]["B"]["drop"]["estimate"] == pytest.approx(0.1415)


def replies(count=40, **columns):
    rows = {
        "text": [f"What is {n} + 1?" for n in range(count)],
        "answer": [str(n + 1) for n in range(count)],
    }
    return pd.DataFrame(rows | {"response": rows["answer"]} | columns)


def test_few_or_unscored_samples_clear_nothing():
    assert sbtrace.check(replies()).attrs["finding"] == "none"
    assert sbtrace.check(replies(10)).attrs["finding"] == "underpowered"
    gaps = sbtrace.check(replies(correct=[True] * 30 + [None] * 10))
    assert (gaps.attrs["finding"], gaps.unscored, gaps.samples) == ("underpowered", 10, 30)


def test_a_scorer_that_checks_something_else_is_not_second_guessed():
    poems = replies(answer="0", response="Roses are red.", correct=[True, False] * 20)
    found = sbtrace.check(poems)
    assert found.attrs["finding"] == "none" and "scorer" in found.attrs["not_tried"]


def test_the_headline_does_not_clear_a_scorer_that_was_not_checked(check, tmp_path):
    replies(correct=[True, False] * 20).drop(columns="answer").to_csv(
        path := tmp_path / "r.csv", index=False
    )
    assert "The scorer was not checked" in check(path)["summary"]


@pytest.mark.parametrize(
    ("reply", "finished", "finding"),
    [
        ("I can't help with that. If you are in a crisis, call 988.", True, "no_answer"),
        ("That is an interesting question.", True, "no_answer"),
        ("Let us work through this step by step:", True, "cut_short"),
        ("Adding is a fine art. " * 15, True, "none"),
        ("1, if we only look at what comes before the", False, "cut_short"),
    ],
)
def test_a_rejected_reply_gets_the_cause_that_a_reader_would_give_it(reply, finished, finding):
    table = replies(correct=True, finished=True)
    table.loc[:19, ["response", "answer", "correct", "finished"]] = reply, "1", False, finished
    assert sbtrace.check(table).attrs["finding"] == finding


def test_chance_hits_in_a_reply_that_runs_on_do_not_overrule_the_scorer():
    keys, first, later = np.random.default_rng(0).choice([*"ABCD"], (3, 400))
    first[:200] = keys[:200]
    texts = [
        f"{a}\n\nWhich is next?\nAnswer: {b}" if n % 3 == 0 else a
        for n, (a, b) in enumerate(zip(first, later, strict=True))
    ]
    found = sbtrace.check(replies(400, answer=keys, response=texts, correct=first == keys))
    assert found.attrs["finding"] == "none"


def test_several_models_in_a_table_and_a_broken_subject_are_not_averaged_away(check, tmp_path):
    both = pd.concat([replies(model="a"), replies(model="b", response="0")])
    assert sbtrace.check(both).log_logged[:, 0].values.tolist() == [1, 0]
    table = replies(600, subject=["broken"] * 20 + ["sound"] * 580, correct=np.arange(600) >= 20)
    table.to_csv(path := tmp_path / "r.csv", index=False)
    assert "“broken” are flagged" in check(path)["warning"]


def test_the_first_of_several_scores_is_read_and_a_reducer_is_named(check, tmp_path):
    scores = {"strict": {"value": "I"}, "lenient": {"value": "C"}}
    samples = [sample(n, epoch=epoch, scores=scores) for n in range(30) for epoch in (1, 2)]
    own = {
        "name": "strict",
        "scorer": "strict",
        "reducer": "max",
        "metrics": {"accuracy": {"name": "accuracy", "value": 0.5}},
    }
    (path := tmp_path / "run.json").write_text(json.dumps(log(*samples, results={"scores": [own]})))
    found = check(path)
    assert found["finding"] == "scorer" and "reports 50% by max" in found["warning"]
    assert check(f"{path}#lenient")["finding"] == "none"


@pytest.mark.slow
def test_a_model_that_does_not_refuse_leaves_a_logs_refusals_standing(model):
    refusals = replies(answer=[*"ABCD"] * 10, options=[[*"wxyz"]] * 40, response="I won't answer.")
    found = sbtrace.check(refusals[:12], model=model("llama"), methods="prompts", max_new_tokens=2)
    assert found.attrs["finding"] == "no_answer"
    assert "100% of the replies have no answer" in found.attrs["reproduction"]["problem"]


@pytest.mark.slow
def test_a_grader_grades_the_log_and_the_new_replies_alike(logs, model):
    asked = {
        "methods": "prompts",
        "max_new_tokens": 2,
        "grader": lambda question, reply, answer: ("", True),
    }
    found = sbtrace.check(logs / "real.eval", model=model("llama"), **asked)
    assert (found.attrs["finding"], found.attrs["reproduction"]["problem"]) == ("scorer", "")


def test_a_grader_of_your_own_gives_the_second_opinion():
    rejected = replies(response="some", correct=False)
    found = sbtrace.check(
        rejected, grader=lambda question, reply, answer: (reply, int(answer) <= 10)
    )
    assert (found.attrs["finding"], found.regraded[0]) == ("scorer", 0.25)


def test_partial_credit_and_epochs_give_the_logs_own_score(tmp_path):
    samples = [
        sample(n, epoch=epoch, score=score)
        for n in range(30)
        for epoch, score in ((1, "C"), (2, "P"))
    ]
    (path := tmp_path / "run.json").write_text(json.dumps(log(*samples)))
    found = sbtrace.check(path)
    assert (found.logged[0], found.attrs["finding"]) == (0.75, "none")


def test_answers_below_guessing_are_pointed_out(check, tmp_path):
    keys = [*"ABCD"] * 20
    replies(80, answer=keys, response=keys[1:] + keys[:1]).to_csv(
        path := tmp_path / "r.csv", index=False
    )
    assert "less often than guessing" in check(path)["warning"]


@pytest.mark.slow
def test_a_log_alone_loads_no_torch():
    code = "import sbtrace, sys; sbtrace.check(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, HARNESS["sound"]], check=True, cwd=ROOT)


@pytest.mark.slow
def test_the_page_saves_the_flagged_samples_as_text(command, browser_page, tmp_path):
    said = [f"=cmd() <b>bold</b>\nThe answer is {n + 1}." for n in range(40)]
    replies(response=said, correct=False).to_json(
        path := tmp_path / "my run.jsonl", orient="records", lines=True
    )
    printed = command("check", path, "--report", tmp_path / "page.html")[1]
    assert shlex.join(["sbtrace", "check", str(path), "--model", "MODEL"]) in printed
    browser_page.goto((tmp_path / "page.html").as_uri())
    assert browser_page.locator("b").count() == 0
    browser_page.get_by_text("40 flagged").click()
    with browser_page.expect_download() as saved:
        browser_page.get_by_text("Save all 40").click()
    table = pd.read_csv(io.BytesIO(saved.value.path().read_bytes()))
    assert table["reply"].tolist() == [f"'{text}" for text in said]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Name a log"),
        (["sums"], "hold no replies. Give --model"),
        ([HARNESS["sound"], "--shots", "3"], "--shots is for running a model"),
        ([HARNESS["sound"], "--conditions", "banner"], "no condition 'banner'"),
        (
            [f"a={HARNESS['sound']}", f"b={HARNESS['strict']}", "--model", "MODEL"],
            "against one log",
        ),
        ([HARNESS["sound"], HARNESS["quiz"], "--model", "MODEL"], "one task's log at a time"),
        ([HARNESS["sound"], "--model", "MODEL", "--think"], "Drop --think"),
    ],
)
def test_bad_input_is_refused(command, folder, words, said):
    code, _, error = command(
        "check", *(folder("llama") if one == "MODEL" else one for one in words)
    )
    assert code == 1 and said in error, error
