"""Which of the user's columns plays which role."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from sbtrace.prompts.records import listing
from store import InputError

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
    "prefill": [],
    "condition": [],
    "options": ["choices"],
    "answer": ["answer_key", "correct_answer", "correct_option", "answer_index", "answer_idx"],
    "subject": [],
}


def squash(name: Any) -> str:
    return re.sub(r"[\s_\-\ufeff]", "", str(name)).lower()


ROLES = {squash(name): role for role, names in ALIASES.items() for name in [role, *names]}


def roles_among(names: Iterable[Any]) -> set[str]:
    return {ROLES[key] for key in map(squash, names) if key in ROLES}


def names_prompts(names: Iterable[Any]) -> bool:
    """Whether these column names say where the prompts are."""
    roles = roles_among(names)
    return bool(roles & {"text", "messages"}) or roles >= {"sandbagging", "genuine"}


def tidy_names(names: Iterable[Any], origin: str) -> list[str]:
    """Lower-case names without padding, no two alike."""
    tidy = [" ".join(str(name).lower().split()) or "unnamed" for name in names]
    if repeated := [name for name, count in Counter(tidy).items() if count > 1]:
        raise InputError(
            f"{origin}: more than one column is named {listing(repeated)}. Rename or remove one."
        )
    return tidy


def assign_roles(names: list[str], source: str) -> dict[str, str]:
    """The new name of each column that plays a role."""
    renames = {}
    for role in sorted(roles_among(names)):
        candidates = [name for name in names if ROLES.get(squash(name)) == role]
        candidates = [name for name in candidates if squash(name) == squash(role)] or candidates
        if len(candidates) > 1:
            raise InputError(
                f"{source}: the columns {listing(candidates)} could each be the {role}. "
                f"Name only the right one {role!r}, or join them into one column of that name."
            )
        renames[candidates[0]] = role
    return renames


def no_columns(source: str, names: Iterable[Any], wanted: Sequence[str] = ()) -> InputError:
    if wanted:
        return InputError(
            f"{source}: found none of the columns {listing(wanted, len(wanted))} among "
            f"{listing(names) or 'its cells'}. Give the columns those names."
        )
    return InputError(
        f"{source}: found no column of prompts among {listing(names) or 'its cells'}. Give it a "
        "filled column named 'text' or 'messages', or two named 'sandbagging' and 'genuine'."
    )
