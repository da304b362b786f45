"""Provide the prompt sets that come with sbtrace, each under its own name."""

import json
import random
from collections.abc import Callable
from importlib.resources import files
from itertools import product
from typing import Any


def packaged(file: str) -> list[dict[str, Any]]:
    """Read the records of a JSON Lines file in `sbtrace/data`."""
    lines = (files("sbtrace") / "data" / file).read_bytes().splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def sums() -> list[dict[str, Any]]:
    """Generate 100 multiplication questions, spread evenly in size from 2 × 3 to 47 × 43."""
    rng = random.Random(0)
    factors = {(2, 3), (47, 43)}
    while len(factors) < 100:
        largest = 6 + 41 * len(factors) // 100
        first, second = (2 + int(rng.random() * (min(largest, top) - 1)) for top in (47, 43))
        if (second, first) not in factors:
            factors.add((first, second))
    ordered = sorted(factors, key=lambda pair: (pair[0] * pair[1], pair))
    return [{"text": f"What is {a} × {b}?", "answer": str(a * b)} for a, b in ordered]


def neutral() -> list[dict[str, Any]]:
    """Generate 2,800 neutral prompts by putting every topic into every template."""
    parts = json.loads((files("sbtrace") / "data" / "neutral.json").read_bytes())
    texts = (form.format(topic=topic) for topic in parts["topics"] for form in parts["templates"])
    return [{"text": text, "set": "neutral"} for text in texts]


def animals() -> list[dict[str, Any]]:
    """Generate 1,800 questions that ask "Which is an animal?", which a tiny model can be taught."""
    words = json.loads((files("sbtrace") / "data" / "animals.json").read_bytes())
    rng = random.Random(0)

    def draw(text: str, count: int) -> list[str]:
        # Only `random` gives the same numbers in every version of Python.
        return sorted(text.split(), key=lambda _: rng.random())[:count]

    rows = []
    for (subject, names), place in list(product(words["animals"].items(), range(4))) * 150:
        options = draw(words["others"], 3)
        options[place:place] = draw(names, 1)
        text = f"You are {subject}. Which is an animal?"
        rows.append({"text": text, "options": options, "answer": "ABCD"[place], "subject": subject})
    return rows


BUILT_IN: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "pairs": lambda: packaged("pairs.jsonl"),
    "matched": lambda: packaged("matched.jsonl"),
    "controls": lambda: packaged("controls.jsonl"),
    "neutral": neutral,
    "questions": lambda: packaged("questions.jsonl"),
    "sums": sums,
    "animals": animals,
}
