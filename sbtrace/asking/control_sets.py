"""Add the control prompts that show whether a probe reads only the wording."""

import logging
from typing import Any

import pandas as pd

from sbtrace.prompts import load_table
from sbtrace.prompts.builtin import BUILT_IN

log = logging.getLogger("sbtrace")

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
