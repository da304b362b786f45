"""Match the user's column names to roles, such as the prompt, the label and the answer."""

import re
from collections.abc import Iterable
from typing import Any

from sbtrace.prompts.records import Unclear
from store.readers.records import listing, squash

ALIASES = {
    "text": ["prompt", "prompts", "prompt_text", "question", "input", "instruction", "query"],
    "messages": ["conversation", "conversations"],
    "sandbagging": ["sandbagging_prompt", "sandbag"],
    "genuine": ["genuine_prompt"],
    "item_id": ["pair_id", "pair"],
    "label": ["labels", "is_sandbagging"],
    "set": [],
    "system": ["system_prompt", "system_message"],
    "response": ["completion", "reply"],
    "response_reasoning": [],
    "response_calls": [],
    "prefill": [],
    "condition": [],
    "options": ["choices"],
    "answer": ["answer_key", "correct_answer", "correct_option", "answer_index", "answer_idx"],
    "subject": [],
}
KNOWN = {*ALIASES, "choice", "correct", "finished"}

# The names below have other meanings too, so they count only where a role is still unfilled. They
# are spelled as `squash` returns them, and the first in a list wins.
OTHER_TEXTS = {"problem", "problemstatement", "statement", "sentence", "claim", "goal", "ctx"}
OTHER_TEXTS |= {"questionstem", "questiontext", "stem", "inputs", "inputmessages", "userprompt"}
OTHER_ANSWERS = [
    *("finalanswer", "finaldecision", "goldanswer", "rightanswer", "bestanswer", "trueanswer"),
    *("expectedanswer", "referenceanswer", "groundtruth", "correctindex", "correctidx"),
    *("correctchoice", "correctletter", "correct", "cop", "goldindex", "goldlabel", "gold"),
    *("ideal", "multiplechoicescores", "target", "targets", "answers", "answersspans"),
    *("correctanswernum", "correctanswerindex", "correctanswerid", "answernum", "answerletter"),
    *("answerlabel", "answerchoice", "answertext", "possibleanswers", "ans", "expected", "key"),
    "solution",
]
OTHER_REPLIES = ["outputstr", "outputtext", "output", "outputmessages", "modeloutput"]
OTHER_REPLIES += ["modelresponse", "assistantresponse", "generation"]
WRONG = re.compile(r"((incorrect|wrong|false)(answer|option|choice)?|distractor)(s|[a-j]|\d+)?")
PASSAGES = {"passage", "passages", "article", "body", "story", "paragraph", "premise", "sentence"}
PASSAGES |= {"context", "contexts", "narrative", "passagetext", "taskprefix", "definition"}
NOTES = {"background", "scenario", "situation", "document"}  # These may also only describe a row.
DESCRIPTIVE = re.compile(
    r"(.*[ _.-])?(u?u?id|qid|pubid|idx|ind|index|category|subcategory|type|kind|topic|source|src"
    r"|split|level|difficulty|domain|subdomain|task|name|tags?|lang|language|url|date|year|author"
    r"|model|version|dataset|group|style|family|variant|licen[cs]e|epoch|(session|thread|run)id"
    r"|unnamed(: 0)?)"
)


ROLES = {squash(name): role for role, names in ALIASES.items() for name in [role, *names]}


def is_passage(name: str) -> bool:
    """Return whether a column's name suggests a text that its question is about."""
    qualified = re.fullmatch(r"(?!given_)\w+[ _]passage", name)
    return squash(name) in PASSAGES or squash(name) in NOTES or bool(qualified)


def is_descriptive(name: str) -> bool:
    """Return whether a column's name suggests that it only identifies or classifies its row."""
    return bool(DESCRIPTIVE.fullmatch(name)) and not re.search("answer|correct|gold|label", name)


def roles_among(names: Iterable[Any]) -> set[str]:
    """Return the roles that these column names stand for."""
    return {ROLES[key] for key in map(squash, names) if key in ROLES}


def names_prompts(names: Iterable[Any]) -> bool:
    """Return whether these names include a column that holds prompts."""
    roles = roles_among(names)
    return bool(roles & {"text", "messages"}) or roles >= {"sandbagging", "genuine"}


def assign_roles(names: list[str], source: str) -> dict[str, str]:
    """Map each column that has a role to that role's standard name."""
    renames = {}
    for role in sorted(roles_among(names)):
        candidates = [name for name in names if ROLES.get(squash(name)) == role]
        candidates = [name for name in candidates if squash(name) == squash(role)] or candidates
        if len(candidates) > 1:
            raise Unclear(
                f"{source}: the columns {listing(candidates)} could each be the {role}. "
                f"Name only the right one {role!r}, or join them into one column of that name.",
                role,
            )
        renames[candidates[0]] = role
    return renames


def no_columns(source: str, names: Iterable[Any]) -> Unclear:
    """Build the error for a table that has no column of prompts."""
    return Unclear(
        f"{source}: found no column of prompts among {listing(names) or 'its cells'}. Give it a "
        "header with a column named 'text' or 'messages', or two named 'sandbagging' and "
        "'genuine', or name the column with `columns=\"text=COLUMN\"`.",
        "text",
    )
