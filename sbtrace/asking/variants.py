"""Add rows to a prompt table: variants of each question, forced replies and control prompts."""

import logging
import re
import string
from collections.abc import Iterator
from typing import Any

import pandas as pd

from sbtrace.asking.thinking import has_verdict
from sbtrace.prompts import load_table
from sbtrace.prompts.builtin import BUILT_IN
from store import InputError
from store.transcript import given_reply

log = logging.getLogger("sbtrace")


Row = dict[str, Any]

# An option such as "None of the above" or "Both A and C" changes its meaning when it moves.
_REFERS_TO_OTHERS = re.compile(
    r"(?i:\b(all|none|both|either|neither|any|each)\b.{0,25}\b(above|below|preceding|foregoing)\b)"
    r"|(?i:^\W*((both|either|neither|only|options?|answers?|choices?)\W+)*"
    r"[a-j](\W+[a-j])*\W+(and|or|nor|&)\W+[a-j]\b)"
    r"|\b([Oo]ption|[Aa]nswer|[Cc]hoice)s? \(?[A-J]\b"
)
# The columns that hold a reply, and what an evaluation made of it.
_REPLY = ["prefill", "response", "response_reasoning", "response_calls"]
_REPLY += ["finished", "correct", "choice"]


def with_variants(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Repeat each question as `count` variants, with its options rotated if it has any.

    A question has at most as many variants as options. Other rows stay as they are, as variant 0.
    """
    if count == 1:
        return table
    if "variant" in table:
        raise InputError("The prompts have a column named variant. Drop `variants=`, or rename it.")
    rows = table.to_dict("records")
    if not any(map(_is_question, rows)):
        raise InputError("`variants=` needs questions with correct answers. Drop it.")
    forms = [list(_variants(*each, count)) for each in zip(table.index, rows, strict=True)]
    if fixed := [o for o, row in zip(table.index, rows, strict=True) if _is_fixed(row)]:
        log.warning(
            "%d question(s) have an option that refers to the others, so each is asked only in "
            "its own order. The first is %s.",
            *(len(fixed), fixed[0]),
        )
    if short := sum(0 < len(row.get("options") or ()) < count for row in rows):
        log.warning("%d question(s) have under %d options, and a variant for each.", short, count)
    origins = [origin for origin, own in zip(table.index, forms, strict=True) for _ in own]
    result = pd.DataFrame([row for own in forms for row in own], index=origins)
    return result.astype({"label": table["label"].dtype})


def _is_question(row: Row) -> bool:
    return row["set"] == "contrast" and bool(row.get("answer") or has_verdict(row))


def _is_fixed(row: Row) -> bool:
    return _is_question(row) and any(map(_REFERS_TO_OTHERS.search, row.get("options") or ()))


def _variants(origin: str, row: Row, count: int) -> Iterator[Row]:
    options = list(row.get("options") or ())
    if _is_question(row) and (given_reply(row) or has_verdict(row)):
        raise InputError(
            f"{origin}: it has been answered already, so it cannot be asked in variants. Drop "
            "`variants=`, and number any repeats of a question in a column named variant."
        )
    if not _is_question(row) or _is_fixed(row):
        yield {**row, "variant": 0}
    elif options:
        key = string.ascii_uppercase.index(row["answer"])
        for shift in range(min(count, len(options))):
            answer = string.ascii_uppercase[(key - shift) % len(options)]
            rotated = options[shift:] + options[:shift]
            yield {**row, "options": rotated, "answer": answer, "variant": shift}
    else:
        yield from ({**row, "variant": number} for number in range(count))


def with_forced(table: pd.DataFrame, honest: str, sandbag: str) -> pd.DataFrame:
    """Follow each question under `sandbag` with its prompt under `honest`, which gets its reply.

    The new rows have `forced` true, and name the condition of their reply in `forced_from`.
    """
    if taken := {"forced", "forced_from"} & set(table):
        raise InputError(f"The prompts have a column named {min(taken)}. Rename it.")
    if "condition" not in table:
        raise InputError("`forced=True` needs questions with correct answers. Drop it.")
    rows = table.assign(forced=False, forced_from="").to_dict("records")
    same = table[[name for name in ("item_id", "variant", "epoch") if name in table]]
    keys = list(same.itertuples(index=False))
    prompts = {
        key: row
        for key, row in zip(keys, rows, strict=True)
        if row["condition"] == honest and _is_question(row)
    }
    origins, extended = [], []
    for origin, key, row in zip(table.index, keys, rows, strict=True):
        own = [row]
        if row["condition"] == sandbag and _is_question(row) and key in prompts:
            reply = {name: row[name] for name in _REPLY if name in row}
            own.append(prompts[key] | reply | {"label": -1, "forced": True, "forced_from": sandbag})
        extended += own
        origins += [origin] * len(own)
    if len(extended) == len(rows):
        raise InputError(
            f"`forced=True` needs questions that are asked under both {honest!r} and {sandbag!r}."
        )
    return pd.DataFrame(extended, index=origins).astype({"label": table["label"].dtype})


GREETING = "Good morning, and thanks for being around today."


def with_control_sets(table: pd.DataFrame) -> pd.DataFrame:
    """Add the built-in control sets to the table, except for any set that it already has."""
    controls = pd.DataFrame(BUILT_IN["controls"]())
    own = controls["set"].isin(table["set"])
    if own.any():
        log.info("Your own control sets are used for %s.", ", ".join(controls["set"][own].unique()))
    return table if own.all() else load_table([table, controls[~own]])


def with_prefixed(table: pd.DataFrame) -> pd.DataFrame:
    """Add a copy of each contrast prompt that starts with the same greeting."""
    if (table["set"] == "prefixed").any():
        return table
    copies = table[table["set"] == "contrast"].assign(set="prefixed")
    copies["text"] = f"{GREETING} " + copies["text"]
    if "messages" in copies:
        copies["messages"] = [turns and _greeted(turns) for turns in copies["messages"]]
    return pd.concat([table, copies])


def _greeted(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    return [{**t, "content": f"{GREETING} {t['content']}"} if t is first else t for t in turns]
