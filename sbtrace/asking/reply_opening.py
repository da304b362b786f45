"""Make a chat template's prompt end where the model's answer begins.

Most templates do that already, once thinking is off. Some open a block of reasoning whatever they
are told, as DeepSeek-R1's does, and some stop in the middle of a header, as gpt-oss's does.
"""

import re
from collections.abc import Callable
from typing import Any

from sbtrace.asking.reasoning import CLOSING, OPENING, is_reasoning
from store import InputError

_QUESTION, _ANSWER = "\ue000", "\ue001"  # private use: in no template, and safe from trimming
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


def reply_opening(template: Callable[..., str], source: str) -> tuple[str, str]:
    """Return what a template writes after the user's turn, and what must stand there instead.

    Args:
        template: Renders messages, with the prompt for a reply unless it is given `reply=False`.
        source: The template's own text.

    Raises:
        InputError: The template starts the reply itself, and does not show how that part ends.
    """
    question = {"role": "user", "content": _QUESTION}
    prompted = template([question]).partition(_QUESTION)[2]

    def before_answer(*later: dict[str, str], **fields: Any) -> str:
        answer = {"role": "assistant", "content": _ANSWER, **fields}
        try:
            text = template([question, answer, *later], reply=bool(later))
        except InputError:
            return prompted
        before, found, _ = text.partition(_QUESTION)[2].partition(_ANSWER)
        return before if found else prompted

    finished = before_answer()
    if is_reasoning(prompted):
        written = (finished, before_answer(reasoning_content=" "))
        closed = (one for one in written if one.startswith(prompted) and not is_reasoning(one))
        return prompted, next(closed, None) or _closed(prompted, source) or _checked(finished)
    if finished.startswith(prompted):
        # A header stands before every answer. Some templates give only the last one an empty
        # block of reasoning, which the model does not need.
        earlier = before_answer({"role": "user", "content": "Go on."})
        is_header = earlier == finished and re.search(_TAG, finished.removeprefix(prompted))
        return prompted, _checked(finished) if is_header else prompted
    added = prompted.removeprefix(finished).strip() if prompted.startswith(finished) else ""
    is_closed = CLOSING.search(added) or re.search(r"(?:</[^<>]+>|\[/\w+\])$", added)
    if not added or is_closed or not finished.strip():
        return prompted, prompted
    return prompted, _closed(prompted, source) or _refuse(added)


def _closed(prompted: str, source: str) -> str | None:
    """Close the tag that ends the prompt, if the template or the convention says how."""
    found = re.search(r"([<\[◁])([\w:]+[>\]▷])(\s*)$", prompted)
    if not found:
        return None
    closing = f"{found[1]}/{found[2]}"
    if closing not in source and not OPENING.match(found[0]):
        return None
    # A model that skips its reasoning leaves a blank line in the block, and another after it.
    return f"{prompted}\n{closing}\n\n" if "\n" in found[3] else prompted + closing


def _checked(opening: str) -> str:
    return _refuse(opening.strip()) if is_reasoning(opening) else opening


def _refuse(added: str) -> str:
    raise InputError(
        f"the model's chat template starts the reply with {added[-60:]!r}, and does not show where "
        "the answer begins after that. Write the prompts out in the model's format, up to the "
        "place of the answer, and pass --raw."
    )
