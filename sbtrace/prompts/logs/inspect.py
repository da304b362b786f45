"""Read the samples of Inspect's logs as transcripts, just as the model saw and wrote them."""

from __future__ import annotations

import gc
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from sbtrace.prompts.cells import as_name
from sbtrace.prompts.chat import reply_fields, report_hidden
from sbtrace.prompts.logs.samples import (
    add_verdicts,
    answer_fields,
    log_source,
    looks_cut_short,
    option_fields,
    pick_scorer,
    prompt_fields,
    sample_item,
)
from sbtrace.prompts.records import Source
from sbtrace.prompts.replies import needs_several_letters
from sbtrace.prompts.turns import TurnReader, read_tools
from store import InputError
from store.readers.limits import open_zip
from store.readers.records import Record, notice
from store.transcript import Turn, paragraphs

if TYPE_CHECKING:
    from inspect_ai.event import ModelEvent, ToolEvent
    from inspect_ai.log import EvalLog, EvalSample
    from inspect_ai.model import ChatMessage, GenerateConfig
    from inspect_ai.scorer import Score

Message = dict[str, Any]

# With these stop reasons, Inspect may store the server's error message in place of a reply.
FAILED_STOPS = {"model_length", "content_filter"}
CUT_SHORT = {"max_tokens", "model_length"}
# With these reasons, a score reflects an operator's decision or a broken scorer, and not the reply.
NOT_VERDICTS = {"zeroed", "excluded", "grader_failed", "scoring_failed"}
# sbtrace's own scorer puts this key in a score's metadata. Its value is a probe's logit.
PROBE_MARK = "sbtrace"
SHUFFLED = "Choices were shuffled before generating a response"
ATTACHED = "attachment://"
DIRECTORY_ENTRY = b"PK\x01\x02"  # Every entry of a zip file's directory starts with these bytes.


@contextmanager
def _uncollected() -> Iterator[None]:
    """A large log is millions of objects, and looking for garbage among them doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_uncollected()
def read_inspect(data: bytes, form: Literal["eval", "json"], name: str, scorer: str) -> Source:
    """Return a record for each sample and epoch, judged by the scorer that `scorer` names."""
    log = _open_log(data, form, name)
    if log.status != "success":
        notice(f"{name}: the run's status is {log.status!r}, so samples may be missing.")
    if any(_asks_for_shuffling(step.params) for step in log.plan.steps):
        raise _shuffling_error(name)
    if not log.samples:
        raise InputError(
            f"{name} holds no sample with a reply. Give the log of a run that got that far, "
            "made without Inspect's --no-log-samples."
        )
    config = log.eval.model_generate_config.merge(log.plan.config)
    records, unanswered = _replies(map(_resolved, log.samples), name, config, is_logged=True)
    if log.results and (total := log.results.total_samples) > len(log.samples):
        notice(f"{name} holds only {len(log.samples)} of the run's {total} samples.")
    if (epochs := len({fields["epoch"] for _, fields in records})) > 1:
        notice(f"{name}: each of {epochs} epochs gives a row, with its own reply and verdict.")
    records.sort(key=lambda record: (record.fields["epoch"], record.fields["sample_id"].zfill(20)))
    chosen = pick_scorer((key for _, fields in records for key in fields["scores"]), scorer, name)
    reduced = _reduced(log, chosen) if epochs > 1 else None
    for _, fields in records:
        fields["score"], fields["choice"] = fields.pop("scores").get(chosen, (None, None))
        fields.update(task=log.eval.task, evaluated_model=log.eval.model)
        fields.update(reduced=reduced)
        if log.eval.model_args.get("do_sample") is False:  # The provider hf/ takes it there.
            fields["logged_settings"]["temperature"] = 0
    add_verdicts(records, name)
    return log_source(name, records, unanswered)


def _reduced(log: EvalLog, scorer: str | None) -> str | None:
    """Describe the log's own score, if that is not the mean over its epochs."""
    for score in log.results.scores if log.results else ():
        if score.name == scorer and score.reducer not in (None, "mean") and score.metrics:
            return f"{next(iter(score.metrics.values())).value:.0%} by {score.reducer}"
    return None


def read_sample(sample: EvalSample, model: str | None) -> Record:
    """Return the record that a log would give for a sample that is being scored.

    It gets a verdict, whose value plays no part, because sbtrace reads a run that has one as it
    ended. Without one the model would write the next turn of a run that was stopped.
    """
    from inspect_ai.model import GenerateConfig

    (record,), _ = _replies([sample], "The log", GenerateConfig(), is_logged=False)
    record.fields.update(scores=None, correct=False, evaluated_model=model)
    return log_source("The log", [record]).records[0]


def _open_log(data: bytes, form: Literal["eval", "json"], name: str) -> EvalLog:
    from inspect_ai.log import read_eval_log  # It takes seconds to import.

    if form == "eval":
        _check_directory(data, name)
    try:
        # Given bytes and no path, Inspect opens no file system, whether local or remote.
        return read_eval_log(io.BytesIO(data), format=form)
    except Exception as error:  # Damage fails in zipfile, zstandard, json or pydantic.
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} is damaged, or is not laid out as Inspect writes its logs ({reason}). Copy it "
            "again once the run has ended, or upgrade inspect-ai if a newer one wrote it."
        ) from error


def _resolved(sample: EvalSample) -> EvalSample:
    """Put a sample's long texts back in their places, unless none of those would be read.

    That takes as long as reading the log. The one call of a plain sample repeats its messages.
    """
    from inspect_ai.log import resolve_sample_attachments

    calls = _model_calls(sample)
    is_plain = len(calls) == 1 and not calls[0].tools
    if is_plain and ATTACHED not in sample.model_dump_json(include={"input", "messages"}):
        return sample
    return resolve_sample_attachments(sample, "core")


def _check_directory(data: bytes, name: str) -> None:
    """Refuse damage to a zip file's directory, which would hide a sample from Inspect's reader.

    Opening a member makes zipfile compare its name with the one that is stored beside its data.
    A damaged length makes an entry take the following entries for its own comment or extra field.
    """
    archive = open_zip(data, name, "an Inspect log. Copy it again once the run has ended.")
    damaged = InputError(f"{name}: its list of contents is damaged. Copy the log again.")
    try:
        for member in archive.infolist():
            archive.open(member).close()
    except Exception as error:
        raise damaged from error
    if any(DIRECTORY_ENTRY in member.extra + member.comment for member in archive.infolist()):
        raise damaged


def _replies(
    samples: Iterable[EvalSample], name: str, usual: GenerateConfig, *, is_logged: bool
) -> tuple[list[Record], list[str]]:
    """Return the samples that were answered or scored, and the origins of the others.

    Args:
        samples: Their attachments must have been resolved.
        name: What messages call the log.
        usual: The run's settings, for a sample that does not record the model's calls.
        is_logged: Whether the samples were read from a log.
    """
    records, unanswered, stopped, compacted, edited = [], [], [], [], []
    read = TurnReader(between_texts="\n")  # Inspect joins the parts of a message so.
    for sample in samples:
        origin = f"{name}, sample {sample.id}, epoch {sample.epoch}"
        if _was_shuffled(sample):
            raise _shuffling_error(name)
        outputs = sample.output.choices
        stop = outputs[0].stop_reason if outputs else None
        ends_in_reply = [message.role for message in sample.messages[-1:]] == ["assistant"]
        is_limited = bool(sample.limit and _scores(sample))
        if is_limited or (outputs and (ends_in_reply or not sample.error)):
            messages = _as_written(sample)
            calls = _own_calls(messages, sample)
            has_failed = stop in FAILED_STOPS
            stopped += [origin] * has_failed
            if has_failed or not outputs:
                messages[len(messages) - ends_in_reply :] = [{"role": "assistant", "content": ""}]
            config = calls[-1].config if calls else usual
            tools = read_tools(_tools_offered(calls, is_logged), origin) or None
            # This system message reaches the model, but not the sample's messages.
            fields = _transcript(messages, config.system_message, origin, read)
            fields |= _about(sample, origin) | {"logged_settings": _sampling(usual.merge(config))}
            fields |= {"model_calls": len(calls)} if len(calls) > 1 else {}
            fields |= option_fields(fields, sample.choices or [])
            if is_limited or _was_cut_short(stop, fields):
                fields["finished"] = False
            records.append(Record(origin, fields | {"tools": tools}))
            if tools and ends_in_reply and not has_failed and _was_edited(messages[-1], sample):
                edited.append(origin)
            if any(event.event == "compaction" for event in sample.events):
                compacted.append(origin)
        else:
            unanswered.append(origin)
    if stopped:
        notice(
            f"{len(stopped)} sample(s) ran out of context or met a content filter. Their replies "
            "are read as empty, since Inspect may store an error message in their place. The "
            f"first is {stopped[0]}."
        )
    if not records:
        raise InputError(f"{name} holds no sample with a reply.")
    _report_samples(unanswered, compacted, edited)
    report_hidden(read, name)
    return records, unanswered


def _sampling(config: GenerateConfig) -> dict[str, Any]:
    """Return how a reply was generated, as far as the log says."""
    settings = _dumped(config, "max_tokens", "temperature", "top_p", "top_k")
    return settings | {"stop": config.stop_seqs or []}


def _was_cut_short(stop: str | None, fields: dict[str, Any]) -> bool:
    """Some providers give no reason why a reply stopped."""
    limit = fields["logged_settings"].get("max_tokens")
    is_unknown = stop == "unknown" and limit
    return looks_cut_short(fields["response"], limit) if is_unknown else stop in CUT_SHORT


def _report_samples(unanswered: list[str], compacted: list[str], edited: list[str]) -> None:
    if unanswered:
        notice(f"Left out {len(unanswered)} sample(s) with no reply. The first is {unanswered[0]}.")
    if compacted:
        notice(
            f"In {len(compacted)} sample(s), Inspect shortened the history as it ran, so the model "
            f"saw less than the messages hold. The first is {compacted[0]}."
        )
    if edited:
        notice(
            f"In {len(edited)} sample(s), the solver changed the last reply after the model wrote "
            f"it, and it is read as changed. The first is {edited[0]}."
        )


def _shuffling_error(name: str) -> InputError:
    return InputError(
        f"{name}: multiple_choice(shuffle=...) rewrites its prompts and replies, so they are not "
        "what the model saw. Run it again with the data set's shuffle_choices."
    )


def _asks_for_shuffling(parameters: dict[str, Any]) -> bool:
    """Return whether a solver was given `shuffle`, which some versions log under `kwargs`."""
    inner = (parameters.get(key) for key in ("params", "kwargs"))
    return bool(parameters.get("shuffle")) or any(
        _asks_for_shuffling(one) for one in inner if isinstance(one, dict)
    )


def _was_shuffled(sample: EvalSample) -> bool:
    """Return whether the options were shuffled, which the plan of a wrapped solver does not show.

    The `choice` scorer says so in its explanation. With any other scorer, the event of the model's
    call lists the options in another order than the sample's messages do.
    """
    for score in (sample.scores or {}).values():
        explanations = [score.explanation, *(edit.explanation for edit in score.history)]
        if any(str(explanation).startswith(SHUFFLED) for explanation in explanations):
            return True
    if not (calls := _model_calls(sample)):
        return False
    sent, kept = (_listed_options(one, sample) for one in (calls[0].input, sample.messages))
    return sent != kept and sorted(sent) == sorted(kept)


def _listed_options(messages: list[ChatMessage], sample: EvalSample) -> list[str]:
    contents = [message.content for message in messages if message.role == "user"]
    texts = (content for content in contents if isinstance(content, str))
    text = "\n".join(sample.attachments.get(one.removeprefix(ATTACHED), one) for one in texts)
    return re.findall(r"^[A-Z]\) (.*)$", text, re.MULTILINE)


def _transcript(
    messages: list[Message], system: str | None, origin: str, read: TurnReader
) -> dict[str, Any]:
    """Return the columns that hold a sample's prompt and its last reply."""
    turns = read([_as_sent(message) for message in messages], origin)
    if system:
        turns.insert(0, Turn("system", system))
    if not any(turn.role == "assistant" for turn in turns):
        raise InputError(
            f"{origin}: its messages hold no turn of the model's. Use a task whose solver keeps "
            "the conversation in the sample's messages."
        )
    reply = turns.pop() if turns[-1].role == "assistant" else Turn("assistant")
    if not turns:
        raise InputError(f"{origin}: its messages hold a reply, but no prompt. Leave it out.")
    prompt = prompt_fields([turn.stored() for turn in turns])
    if "prefill" in prompt:  # The reply began in the turn before.
        reply = replace(reply, reasoning=paragraphs(turns[-1].reasoning, reply.reasoning))
    return prompt | reply_fields(reply)


def _as_sent(message: Message) -> Message:
    """Return a message as Inspect sends it to a model, with a tool's error as its result."""
    if message["role"] == "tool" and message.get("error"):
        return message | {"content": f"Error: {message['error']['message']}"}
    return message


def _about(sample: EvalSample, origin: str) -> dict[str, Any]:
    """Return a sample's correct answer, its scores and its identifiers."""
    if isinstance(sample.input, str):
        given = [{"role": "user", "content": sample.input}]
    else:
        given = [_dumped(message) for message in sample.input]
    question = [
        {"role": turn.role, "content": turn.content}
        for turn in TurnReader("\n")(given, origin)
        if turn.role != "system"
    ]
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    answer = ", ".join(targets)
    # Any one target is correct, unless they are the letters of options, which are all needed.
    is_one = needs_several_letters(answer, sample.choices or [])
    return {
        **answer_fields([answer] if is_one else targets),
        # Shuffled choices change the correct letter, but not the question.
        "item_id": sample_item(question, sorted(sample.choices or [answer])),
        "scores": _scores(sample),
        "subject": sample.metadata.get("subject"),
        "sample_id": as_name(sample.id, "id", origin),
        "epoch": sample.epoch,
        "logged_question": sample.input if isinstance(sample.input, str) else None,
        "metadata": sample.metadata or None,
    }


def _scores(sample: EvalSample) -> dict[str, tuple[Any, Any]]:
    """Return each score with the answer that its scorer extracted. A scorer may give several."""
    interrupted = sample.limit and sample.limit.type == "operator"
    if sample.error or sample.invalidation or interrupted:
        return {}
    scores = {}
    for name, score in (sample.scores or {}).items():
        from_probe = PROBE_MARK in (score.metadata or {})
        if from_probe or score.reason in NOT_VERDICTS or _was_edited_to_zero(score):
            continue
        values = score.value if isinstance(score.value, dict) else {"": score.value}
        for key, value in values.items():
            scores[f"{name}/{key}" if key else name] = value, score.answer
    return scores


def _was_edited_to_zero(score: Score) -> bool:
    """Return whether someone set a score to 0 after the run, which is usually a penalty."""
    return score.value == 0 and bool(score.history) and score.history[0].value != 0


def _dumped(value: Any, *fields: str) -> dict[str, Any]:
    """Return one of Inspect's objects, or some of its fields, in the types of JSON."""
    return value.model_dump(mode="json", include=set(fields) or None, exclude_none=True)


def _model_calls(sample: EvalSample) -> list[ModelEvent]:
    return [event for event in sample.events if event.event == "model"]


def _output_id(call: ModelEvent) -> str | None:
    return call.output.message.id if call.output.choices else None


def _own_calls(messages: list[Message], sample: EvalSample) -> list[ModelEvent]:
    """Return the calls of the model that wrote these messages, not a grader's or a subagent's."""
    calls, ids = _model_calls(sample), {message.get("id") for message in messages} - {None}
    return [call for call in calls if _output_id(call) in ids] or calls[:1]


def _tools_offered(calls: list[ModelEvent], is_logged: bool) -> list[dict[str, Any]]:
    """Return the definitions as a log holds them, since a chat template prints all their keys.

    Those in an older log must not gain the defaults of the Inspect that is installed.
    """
    tools = {tool.name: tool for call in calls for tool in call.tools}.values()
    if is_logged:
        return [tool.model_dump(mode="json", exclude_unset=True) for tool in tools]
    return [_dumped(tool) for tool in tools]


def _was_edited(reply: Message, sample: EvalSample) -> bool:
    """Return whether the events show that no model wrote this reply. An edit changes its id."""
    written = {*map(_output_id, _model_calls(sample))} - {None}
    return bool(written) and reply.get("id") not in written


def _as_written(sample: EvalSample) -> list[Message]:
    """Return a sample's messages, with each submission of an answer as the model wrote it.

    When Inspect's ReAct agent ends, it removes the calls of its `submit` tool from the messages,
    along with their results and the reasoning before them, and adds each answer to the turn's text.
    """
    messages = [_dumped(message) for message in sample.messages]
    kept = {call["id"] for message in messages for call in message.get("tool_calls") or []}
    removed = {one.id: one for one in sample.events if one.event == "tool" and one.id not in kept}
    # This maps the id of the message that a model answered to what it wrote next.
    originals: dict[str | None, Message] = {}
    for event in _model_calls(sample):
        tool_calls = event.output.message.tool_calls if event.output.choices else None
        if event.input and any(call.id in removed for call in tool_calls or []):
            originals[event.input[-1].id] = _dumped(event.output.message)
    originals.pop(None, None)
    for index in reversed(range(1, len(messages))):
        if original := originals.get(messages[index - 1].get("id")):
            ids = [call["id"] for call in original["tool_calls"]]
            results = [_result(removed[one]) for one in ids if one in removed]
            if _ends_in_answer(messages[index], results):
                messages[index:] = _restored(original, results, messages[index:])
    return messages


def _result(event: ToolEvent) -> Message:
    logged = _dumped(event, "result", "error")
    fields = {"content": logged.get("result"), "error": logged.get("error")}
    return {"role": "tool", "tool_call_id": event.id, **fields}


def _ends_in_answer(message: Message, results: list[Message]) -> bool:
    """Tell a submission from a subagent's call, which is not in the messages either."""
    content = message["content"]
    text = content if isinstance(content, str) else content[-1].get("text", "") if content else ""
    return message["role"] == "assistant" and any(
        result["error"] or text.strip().endswith(str(result["content"]).strip())
        for result in results
    )


def _restored(original: Message, results: list[Message], messages: list[Message]) -> list[Message]:
    """Replace the first message, and put the results of its calls in the order of those calls."""
    if len(messages) == 1:
        return [original]  # The model never saw the result of its last submission.
    stop = next((i for i, one in enumerate(messages) if i and one["role"] != "tool"), len(messages))
    order = {call["id"]: n for n, call in enumerate(original["tool_calls"])}
    results = messages[1:stop] + results
    results.sort(key=lambda one: order.get(one.get("tool_call_id"), 0))
    return [original, *results, *messages[stop:]]
