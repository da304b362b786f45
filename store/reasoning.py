"""Recognise the marks with which models set reasoning and tool calls apart from their answer."""

import re
from typing import NamedTuple

_NAME = r"(?:\w{1,12}[:_])?(?:think|thinking|thoughts?|reason|reasoning|scratchpad|analysis)"
_OPENS = [
    rf"<{_NAME}>",
    r"\[THINK\]",
    r"◁think▷",
    r"<\|(?:begin_of_thought|START_THINKING|inner_prefix)\|>",
    r"<\|channel\|>(?:analysis|commentary)(?:<\|message\|>)?",
    r"<\|channel>thought",
    # This and "assistantfinal" are what is left of harmony's headers without special tokens.
    r"\A(?-i:analysis(?=[A-Z0-9]))",
]
_CLOSES = [
    rf"</{_NAME}>",
    r"\[/THINK\]",
    r"◁/think▷",
    r"<\|(?:end_of_thought|END_THINKING|inner_suffix)\|>",
    r"<\|channel\|>final(?:[^\n]{0,40}?<\|message\|>)?",
    r"<channel\|>",
    r"assistantfinal",
    r"\[BEGIN FINAL RESPONSE\]",
]
OPENING = re.compile("|".join(_OPENS), re.IGNORECASE)
CLOSING = re.compile("|".join(_CLOSES), re.IGNORECASE)
_ENDS_OPEN = re.compile(rf"(?:{'|'.join(_OPENS[:-1])})\s*\Z", re.IGNORECASE)

# A call holds JSON or a tag, so that a sentence which only mentions a mark is not taken for one.
_CALL = re.compile(
    r"<tool_call>\s*(?=[{\[<])(.*?)\s*(?:</tool_call>|\Z)"
    r"|(?:\[TOOL_CALLS\]|<\|python_tag\|>)\s*(.+)"
    r'|\A\s*(\{"name":\s*"[^"]+",\s*"parameters":.+)',
    re.DOTALL,
)
_FORMAL_ANSWER = re.compile(r"(?i)^\W*answer\W{0,3}[:=]|\bfinal answer\b|\\boxed|^#### ?\S+$")
_PLAIN_ANSWER = re.compile(
    r"(?i)\b(?:answer|option|choice)(?: to [^,:]{1,60}?)? (?:is|would be)\b|\banswer:"
    r"|\bI(?:'ll| will)? (?:say|answer|choose|pick|go with)\b"
)
_CONCLUSION = re.compile(r"(?i)\W*(?:so|therefore|thus|hence)\b")
_SENTENCE = re.compile(r"\S.*?(?:(?<=\S[.!?])(?= +[A-Z])|$)", re.M)


class Stretch(NamedTuple):
    """The characters of a text, from `start` up to `stop`, that belong to one part."""

    start: int
    stop: int
    part: str


def is_reasoning(text: str) -> bool:
    """Return whether the text ends inside a block of reasoning."""
    return bool(OPENING.search(CLOSING.split(text)[-1]))


def after_reasoning(reply: str) -> str:
    """Return what follows a reply's reasoning, or "" if the reasoning never ends.

    A closing mark is enough, because a chat template may have written the opening one.
    """
    return "" if is_reasoning(reply) else CLOSING.split(reply)[-1]


def opens_reasoning(prompt_text: str, prefill: str = "") -> bool:
    """Return whether a reply starts inside reasoning. A mark in the user's text does not count."""
    return is_reasoning(prefill) or bool(_ENDS_OPEN.search(prompt_text.removesuffix(prefill)[-80:]))


def split_reply(
    prompt_text: str,
    reply_text: str,
    *,
    prefill: str = "",
    worked: bool = False,
    finished: bool = True,
) -> tuple[str, str]:
    """Return a reply's reasoning, and the response that follows it.

    Args:
        prompt_text: The rendered prompt, which may have opened a block of reasoning.
        reply_text: What the model wrote.
        prefill: The start of the reply, with which the prompt ends.
        worked: Whether the model was asked to work step by step. If it writes no marks, its
            response then starts at the sentence that gives its final answer.
        finished: False if the token limit cut the reply short.
    """
    opened = opens_reasoning(prompt_text, prefill)
    start, stop, rest = _reasoning_in(reply_text, opened, worked, finished)
    return reply_text[start:stop].strip(), reply_text[rest:].strip() if rest else reply_text


def stretches_of(
    reply: str, *, opened: bool = False, worked: bool = False, finished: bool = True
) -> list[Stretch]:
    """Return a reply's reasoning, answer and tool calls. The marks between them are left out."""
    start, stop, rest = _reasoning_in(reply, opened, worked, finished)
    found, at = [Stretch(start, stop, "reasoning")], rest
    for call in _CALL.finditer(reply[rest:]):
        start, stop = call.span(call.lastindex or 0)
        found.append(Stretch(at, rest + call.start(), "answer"))
        found.append(Stretch(rest + start, rest + stop, "tool_call"))
        at = rest + call.end()
    found.append(Stretch(at, len(reply), "answer"))
    if at == 0:
        return found[-1:] if reply else []
    return [_trimmed(one, reply) for one in found if reply[one.start : one.stop].strip()]


def _trimmed(stretch: Stretch, text: str) -> Stretch:
    inner = text[stretch.start : stretch.stop]
    start = stretch.stop - len(inner.lstrip())
    return Stretch(start, start + len(inner.strip()), stretch.part)


def _reasoning_in(reply: str, opened: bool, worked: bool, finished: bool) -> tuple[int, int, int]:
    """Return where the reasoning starts and stops, and where the rest of the reply starts."""
    opening = OPENING.match(reply, len(reply) - len(reply.lstrip()))
    start = opening.end() if opening else 0
    closing = CLOSING.search(reply, start)
    if opening or opened:
        return (start, *closing.span()) if closing else (start, len(reply), len(reply))
    # In a logged reply, the opening mark may have been the template's.
    if closing and reply.startswith("\n", closing.end()) and not OPENING.search(reply):
        return (0, *closing.span())
    stop = _final_answer_start(reply, finished) if worked else 0
    return 0, stop, stop


def _final_answer_start(reply: str, finished: bool) -> int:
    """Return where the working ends in a reply that has no marks.

    Where it is not clear which sentence gives the answer, the earlier one is chosen, so that the
    grader sees every answer that the reply puts forward.
    """
    sentences = list(_SENTENCE.finditer(reply))
    formal = [i for i, sentence in enumerate(sentences) if _FORMAL_ANSWER.search(sentence[0])]
    if formal:
        index = formal.pop()
        while formal and formal[-1] == index - 1:
            index = formal.pop()
        return sentences[index].start()
    plain = (one.start() for one in sentences if _PLAIN_ANSWER.search(one[0]))
    if not finished:
        return next(plain, len(reply))
    concluding = (one.start() for one in sentences[-1:] if _CONCLUSION.match(one[0]))
    return next(plain, next(concluding, 0))
