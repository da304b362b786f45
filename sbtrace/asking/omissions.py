"""Name what a chat template leaves out of a transcript, and refuse if that is an instruction."""

from sbtrace.asking.locating import Piece, locate
from sbtrace.asking.reasoning import CLOSING
from sbtrace.asking.writing import Writing
from store import InputError
from store.transcript import Transcript, Turn

_ESSENTIAL = {
    "system": "system prompt",
    "user": "user's message",
    "tool_call": "tool call",
    "tool_result": "tool result",
}


def check_instructions(transcript: Transcript, text: str) -> None:
    """Refuse a rendered text that does not hold every system prompt and turn of the user's."""
    for turn in transcript.turns:
        if turn.role in ("system", "user") and turn.content.strip() not in text:
            raise InputError(
                f"the model's chat template drops or alters its {turn.role} message. "
                "Move that text into the last user message."
            )


def dropped_from(writing: Writing, text: str) -> tuple[str, ...]:
    """Name each kind of thing that the rendered prompt or the given reply lacks."""
    transcript, lost = writing.transcript, []
    said = [turn for turn in transcript.turns if turn.role in ("assistant", "tool")]
    # A later system prompt may repeat an earlier one, so finding its words proves nothing.
    reminds = any(turn.role == "system" for turn in transcript.turns[1:])
    if transcript.tools or reminds or any(_may_be_cut(turn, text) for turn in said):
        lost += locate(writing.prompt, text)[1]
    if transcript.reply and (transcript.reply.reasoning or transcript.reply.calls):
        lost += locate(writing.reply, writing.reply())[1]
    return tuple(sorted({_name(piece, transcript) for piece in lost}))


def _may_be_cut(turn: Turn, text: str) -> bool:
    """Return False for a turn that is plainly whole, which saves rendering a second time."""
    is_plain = not (turn.reasoning or turn.calls or CLOSING.search(turn.content))
    return not is_plain or turn.content.strip() not in text


def _name(piece: Piece, transcript: Transcript) -> str:
    turns = [*transcript.turns, transcript.reply]
    if piece.turn < 0:
        return "tool definitions"
    if piece.part == "reasoning":
        return "earlier reasoning" if piece.turn < len(transcript.turns) else "reasoning"
    is_in_text = piece.part == "tool_call" and piece.details is None
    if piece.part == "answer" or is_in_text:
        turn = turns[piece.turn]
        return "text beside tool calls" if turn and turn.calls else "some of the assistant's text"
    raise InputError(
        f"the model's chat template drops the {_ESSENTIAL[piece.part]} of turn {piece.turn}, "
        "without which the rest makes no sense. Use another model, or write it into another turn."
    )
