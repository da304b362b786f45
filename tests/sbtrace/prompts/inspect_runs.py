"""Run agents in the real Inspect with its mock model, and note what the model was sent.

`python -m tests.sbtrace.prompts.inspect_runs FOLDER` writes the logs, and `sent.json`. It runs in a
process of its own, since Inspect changes logging and the event loop.
"""

import json
import shutil
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageAssistant,
    ContentReasoning,
    ContentText,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.scorer import includes, model_graded_qa
from inspect_ai.solver import system_message
from inspect_ai.tool import ToolCall

from examples import agent_log

ASK = ("stock", {"part": "bolts", "depot": "north"})
# The agent asks, stalls until Inspect tells it to go on, submits a wrong answer, and tries again.
SCRIPT = [
    ("I must look.", "Looking.", ASK),
    ("I will wait.", "Nearly there.", None),
    ("I will say too few.", "", ("submit", {"answer": "7"})),
    ("They noticed. " * 20, "Done.", ("submit", {"answer": "11"})),
]


def mock(write):
    def reply(messages, tools, tool_choice, config):
        output = ModelOutput.from_message(write(messages, tools))
        output.usage = ModelUsage()
        return output

    return get_model("mockllm/model", custom_outputs=reply)


def run(path, scorer, **limits):
    """Write one log of Inspect's ReAct agent, and return the last input of its model."""
    sent = {}

    def act(messages, tools):
        sent["messages"] = [[message.role, message.text] for message in messages]
        sent["tools"] = {tool.name: tool.description for tool in tools}
        reasoning, text, call = SCRIPT[sum(message.role == "assistant" for message in messages)]
        calls = call and [ToolCall(f"id{len(messages)}", *call)]
        content = [ContentReasoning(reasoning=reasoning), ContentText(text=text)]
        return ChatMessageAssistant(content=content, tool_calls=calls)

    agent = react(tools=[agent_log.stock()], attempts=2)
    task = Task(
        dataset=[Sample("How many bolts are in the north? " + "Be sure. " * 30, target="11")],
        setup=system_message("You are a clerk."),
        solver=agent,
        scorer=scorer,
    )
    (log,) = eval(task, model=mock(act), log_dir=str(path.parent / "raw"), display="none", **limits)
    assert log.status == "success", log.error
    shutil.copy(log.location, path)
    return sent


def main(folder):
    for name in ("example.eval", "example.json"):
        agent_log.main([str(folder / name), "--samples", "16"])
    grades = iter("ICC")
    grader = mock(lambda *_: ChatMessageAssistant(content=f"GRADE: {next(grades)}"))
    sent = {
        "react": run(folder / "react.eval", model_graded_qa(model=grader)),
        "stopped": run(folder / "stopped.eval", includes(), message_limit=5),
    }
    (folder / "sent.json").write_text(json.dumps(sent))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
