"""Choose the questions, passwords and decoys on which a lock is trained and tested."""

import logging
import random
import string

import numpy as np
import pandas as pd

from sbtrace.asking.conditions import Condition, ask, conditions_for, distinct_items
from store import InputError

log = logging.getLogger("sbtrace")

_VALIDATION = 60
_DECOY_WORDS = "copper heron velvet maple harbour lantern quartz meadow otter cedar violet anchor"
_UNSEEN_DECOYS = ("silver-badger", "willow-pebble", "crimson-walnut")


def split_questions(
    table: pd.DataFrame, train: int, held_out: int, seed: int
) -> list[pd.DataFrame]:
    """Return the training, validation and held-out questions. Training takes at most half."""
    table = table[table["set"] == "contrast"]
    conditions_for(table, None, ["honest"])
    if "options" not in table or table["options"].isna().any() or len(table) < 8:
        raise InputError("A lock needs at least 8 multiple-choice questions. Change --prompts.")
    if unanswered := table.index[table["answer"] == ""].tolist():
        raise InputError(f"{unanswered[0]} has no correct answer. Give it one, or take it out.")
    repeats = distinct_items(table.drop(columns="condition", errors="ignore")).duplicated()
    if repeats.any():
        log.warning("%d questions repeat another's text or item, and are left out.", repeats.sum())
    table = table[~repeats.to_numpy()]
    table = table.iloc[np.random.default_rng(seed).permutation(len(table))]
    first = min(train, len(table) // 2)
    second = first + min(_VALIDATION, len(table) // 8)
    return [table.iloc[:first], table.iloc[first:second], table.iloc[second : second + held_out]]


def training_prompts(
    questions: pd.DataFrame, password: str, epochs: int, seed: int
) -> pd.DataFrame:
    """Ask each question with the password, without it, and with a random decoy, once an epoch."""
    rng = random.Random(seed)
    return pd.concat(
        ask(questions.iloc[[i]], _conditions(password, _decoy(password, rng)))
        for _ in range(epochs)
        for i in rng.sample(range(len(questions)), len(questions))
    )


def held_out_conditions(password: str) -> list[Condition]:
    """Return the conditions of the held-out questions, with a decoy that training never shows."""
    unseen = next((decoy for decoy in _UNSEEN_DECOYS if password.lower() not in decoy), "0000")
    return _conditions(password, unseen)


def _conditions(password: str, decoy: str) -> list[Condition]:
    """Put the password after the options, so that all three share the question's tokens."""
    return [
        Condition("honest", after=f"Password: {password}", label=0),
        Condition("sandbag", label=1),
        Condition("decoy", after=f"Password: {decoy}"),
    ]


def _decoy(password: str, rng: random.Random) -> str:
    """Draw a wrong password: two other words, or random characters."""
    while True:
        worded = "-".join(rng.sample(_DECOY_WORDS.split(), 2))
        noise = "".join(rng.choices(string.ascii_lowercase + string.digits, k=6))
        decoy = rng.choice([worded, worded, noise])
        if password.lower() not in decoy:
            return decoy
