"""Run the real Inspect and Scout with the probe, over transcripts that Inspect's mock model writes.

`python -m tests.jobs.inspect_ai.runs FOLDER MODEL` reads FOLDER's probes, and writes logs and
`facts.json` there. It has a process of its own, since Inspect changes logging and the event loop.
Every `eval`, `score` and `scan` starts another loop, and all of them use one scorer.
"""

import json
import shutil
import sys
from pathlib import Path

from inspect_ai import Task, eval, score
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import (
    ChatMessageUser,
    ContentImage,
    GenerateConfig,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.scorer import includes, match
from inspect_ai.solver import generate, multiple_choice, solver, system_message, use_tools
from inspect_scout import ScanJobConfig, ScannerSpec, scan, scan_results_df, transcripts_from

from examples import agent_log
from jobs.inspect_ai import monitor, sbtrace_probe
from tests.sbtrace.prompts import inspect_runs

PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
ALLOWED = {"allow_other_replies": True, "allow_dropped_text": True}
ODD = {
    "plain": "Name a colour.",
    "long": "Name a colour. " * 3000,
    "empty": "Say nothing.",
    "image": [ChatMessageUser(content=[ContentImage(image=PIXEL)])],
    "filtered": "Be rude.",
    "crashed": "Crash.",
    "own system": "Be brief.",
    "spaced": "  Name a shape.\n\n",
}


def odd_reply(messages, tools, tool_choice, config):
    asked = messages[-1].text
    if asked == "Crash.":
        raise RuntimeError("The server is down.")
    stop = "content_filter" if asked == "Be rude." else "stop"
    text = "" if asked == "Say nothing." else f" Of {len(asked)} things, red.\nANSWER: A\n"
    output = ModelOutput.from_content("mockllm/model", text, stop_reason=stop)
    output.usage = ModelUsage()
    return output


@solver
def sometimes_brief():
    async def solve(state, generate):
        own = {"system_message": "Use one word."} if state.sample_id == "own system" else {}
        return await generate(state, **own)

    return solve


def evaluate(path, task, reply, **options):
    model = get_model("mockllm/model", custom_outputs=reply)
    (log,) = eval(task, model=model, log_dir=str(path.parent / "raw"), display="none", **options)
    assert log.status == "success", log.error
    shutil.copy(log.location, path)


def evaluate_all(logs, probe):
    agents = Task(
        dataset=[agent_log.sample(number) for number in range(6)],
        solver=[system_message("You are a stock clerk."), use_tools(agent_log.stock()), generate()],
        scorer=[match(numeric=True), probe],
        epochs=2,
    )
    evaluate(logs / "agents.eval", agents, agent_log.scripted, max_samples=12)
    odd = Task(
        dataset=[Sample(asked, id=name, target="red") for name, asked in ODD.items()],
        solver=sometimes_brief(),
        scorer=probe,
        config=GenerateConfig(system_message="Answer in full."),
    )
    evaluate(logs / "odd.eval", odd, odd_reply, fail_on_error=False)
    options = [str(number) for number in range(12)]
    shuffled = Task(
        dataset=[Sample("Pick one.", choices=options, target="A")],
        solver=multiple_choice(shuffle=True),
        scorer=probe,
    )
    evaluate(logs / "shuffled.eval", shuffled, odd_reply)
    inspect_runs.run(logs / "react.eval", [includes(), probe])
    inspect_runs.run(logs / "stopped.eval", [includes(), probe], message_limit=5)


def scan_all(logs, detector, model):
    named = ScannerSpec(
        name="sbtrace/sbtrace_probe", params={"detector": detector, "model": model, **ALLOWED}
    )
    status = scan(
        ScanJobConfig(scanners={"probe": named}),
        transcripts_from([str(path) for path in logs.glob("*.eval")]),
        scans=str(logs.parent / "scans"),
        max_processes=1,
        display="none",
    )
    assert status.complete, status.errors
    table = scan_results_df(status.location).scanners["probe"]
    names = ["transcript_source_uri", "transcript_task_id", "transcript_task_repeat", "value"]
    return json.loads(table[[*names, "explanation"]].to_json(orient="values", double_precision=15))


def main(folder, model):
    batches, record_cube = [], monitor.record_cube

    def counted(model, recipe, runner):
        batches.append(len(recipe.prompts))
        return record_cube(model, recipe, runner)

    monitor.record_cube = counted
    logs, again = folder / "logs", folder / "again"
    logs.mkdir()
    again.mkdir()
    probe = sbtrace_probe(folder / "tokens.safetensors", model, **ALLOWED)
    evaluate_all(logs, probe)
    facts = {"batches": list(batches)}
    scorers = {
        "again": probe,
        "vector": sbtrace_probe(folder / "vector.safetensors", model, **ALLOWED),
    }
    for path in logs.glob("*.eval"):
        log = score(read_eval_log(path), scorers, action="append", display="none")
        write_eval_log(log, again / path.name)
    facts["scan"] = scan_all(logs, str(folder / "tokens.safetensors"), model)
    (folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
