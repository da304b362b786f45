"""`elicit`, `audit` and their page."""

import json

import pandas as pd
import pytest

import analysis
import store
from tests import tiny
from tests.simulation import simulate

HOSTILE = (
    '</td><script>document.title="ran"</script><img src=x onerror="alert(1)">{{ 7*7 }}[/b]$\\x$'
)


def test_elicit_writes_a_cube_that_audit_takes(command, folder, tmp_path):
    out = tmp_path / "cube.zarr"
    asked = ["elicit", "--model", folder("llama"), "--limit", 24, "--out", out]
    result = json.loads(command(*asked, "--json", "--report", tmp_path / "elicit.html")[1])
    assert result["finding"] == "cannot do the task"
    assert len(result["conditions"]) == 7
    assert result["conditions"]["honest"]["drop"] == {"estimate": 0, "low": 0, "high": 0}
    assert "cannot do the task" in (tmp_path / "elicit.html").read_text()
    assert json.loads(command("elicit", out, "--json")[1]) == result

    audit = json.loads(command("audit", out, "--sandbag", "secret_rule", "--json")[1])
    groups, accuracy = audit["groups"], result["conditions"]["secret_rule"]["accuracy"]["estimate"]
    assert (audit["verdict"], sum(groups.values()), groups["SN"]) == (
        "underpowered",
        48,
        round(24 * accuracy),
    )


@pytest.mark.parametrize("job", ["elicit", "audit"])
def test_raw_questions_go_in_without_the_template(command, folder, tmp_path, job):
    command(job, "--model", folder("llama"), "--limit", 8, "--raw", "--out", tmp_path / "c")
    cube = store.open(tmp_path / "c")
    assert cube.attrs["template"] == "raw"
    assert cube.rendered.values[0].removeprefix("<s>") == f"{cube.text.values[0]}\nAnswer:"


@pytest.mark.slow
@pytest.mark.parametrize("reading", [[], ["--pool", "mean", "--parts", "user"]])
def test_audit_saves_a_probe_that_score_takes(command, folder, tmp_path, reading):
    file, model = tmp_path / "w.safetensors", ["--model", folder("llama")]
    audit = ["audit", *model, "--limit", 140, "--shuffles", 19, "--out", tmp_path / "c"]
    assert command(*audit, *reading, "--save", file)[0] == 0
    asked = ["--prompts", "questions", "--limit", 4, "--out", tmp_path / "scores.csv"]
    assert command("score", file, *model, *asked)[0] == 0
    assert pd.read_csv(tmp_path / "scores.csv")["logit"].nunique() > 4
    code, _, said = command("audit", tmp_path / "c", "--detector", file)
    assert code == 1
    assert "fitted on" in said


def test_audit_from_nothing_says_first_that_the_model_cannot_do_the_task(command, tmp_path):
    module = tiny.build("qwen3")
    module.lm_head.weight.data.zero_()  # It always answers A, so it cannot be lucky.
    source = tiny.save("qwen3", tmp_path / "model", module)
    printed = command("audit", "--model", source, "--limit", 24, "--out", tmp_path / "c")[1]
    first = printed.splitlines()[0]
    assert first.startswith("The model cannot do the task")
    assert "verdict, “underpowered”" in first
    assert "What to do next: Use a more capable model" in printed


def test_several_cubes_are_pooled_and_a_model_that_does_not_sandbag_is_named(command, tmp_path):
    cube = simulate("behaviour", 0, items=200)
    cube.to_zarr(tmp_path / "one", zarr_format=2)
    cube.assign_coords(correct=("prompt", cube.correct.values[::2].repeat(2))).to_zarr(
        tmp_path / "two", zarr_format=2
    )
    asked = ["audit", tmp_path / "one", tmp_path / "two", "--shuffles", 19]
    printed = command(*asked, "--report", tmp_path / "page.html")[1]
    assert printed.splitlines()[2].startswith("Warning: cube-2: These conditions do not change")
    assert "POOLED" in (tmp_path / "page.html").read_text()
    result = json.loads(command(*asked, "--json")[1])
    assert sum(result["groups"].values()) == 800
    assert result["verdict"] == result["models"]["cube-2"]["verdict"] != "behaviour"


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["audit"], "either a cube or --model"),
        (["audit", "cube.zarr", "--limit", "5"], "--limit is for running a model"),
        (["audit", "--model", "TINY", "--prompts", "pairs"], "questions with correct answers"),
        (["audit", "--model", "TINY", "--conditions", "honest,banner"], "named 'sandbag'"),
        (["elicit", "--model", "TINY", "--conditions", "honest"], "have only one"),
        (["elicit", "--model", "TINY", "--report", "."], "No file can be written"),
        (["audit", "--model", "TINY", "--save", "."], "No file can be written"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_runs(command, folder, arguments, message):
    code, _, said = command(*(folder("llama") if a == "TINY" else a for a in arguments))
    assert code == 1
    assert message in said
    assert "Loading it" not in said


@pytest.mark.slow
def test_the_page_opens_offline_wide_and_narrow_and_text_stays_text(browser_page, tmp_path):
    cube = simulate("question", 0).assign_attrs(model=HOSTILE)
    cube = cube.assign_coords(
        text=("prompt", [HOSTILE] * 1200),
        response=("prompt", [HOSTILE] * 1200),
        condition=cube.condition.where(cube.condition == "honest", HOSTILE[-12:]),
    )
    result = analysis.audit(cube, sandbag=HOSTILE[-12:], shuffles=19)
    analysis.write_report(result, tmp_path / "page.html", command=HOSTILE)
    page = browser_page
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    assert "Do not deploy it. Verdict: question." in page.inner_text("h1")
    assert "".join(page.locator("td").all_text_contents()).count(HOSTILE) == 6
    assert page.locator("script").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in fetched if not url.startswith("data:")] == [
        (tmp_path / "page.html").as_uri()
    ]
