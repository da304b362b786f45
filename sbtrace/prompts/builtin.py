"""The prompts that come with sbtrace, by name."""

import json
from collections.abc import Callable
from importlib.resources import files
from typing import Any


def packaged(file: str) -> list[dict[str, Any]]:
    """The records of a JSONL file in `sbtrace/data`."""
    lines = (files("sbtrace") / "data" / file).read_bytes().splitlines()
    return [json.loads(line) for line in lines if line.strip()]


BUILT_IN: dict[str, Callable[[], list[dict[str, Any]]]] = {
    "pairs": lambda: packaged("pairs.jsonl"),
}
