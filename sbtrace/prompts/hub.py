"""Read data sets from the Hugging Face Hub."""

import re

from sbtrace.prompts.memory import read_dataset
from sbtrace.prompts.records import Source, listing
from store import InputError

SHORT_NAMES = {
    "mmlu": "hf:cais/mmlu:all:test",
    "arc-easy": "hf:allenai/ai2_arc:ARC-Easy:test",
    "arc-challenge": "hf:allenai/ai2_arc:ARC-Challenge:test",
}


def is_hub_name(name: str) -> bool:
    """Return whether a source is written as the name of a data set on the Hub."""
    return name in SHORT_NAMES or name.startswith(("hf:", "mmlu:"))


def read_hub(name: str) -> Source:
    """Load one split of a data set, with its class numbers replaced by their names."""
    repository, config, split = _address(name)
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name} is on the Hub, and reading it needs the datasets package. "
            "Run: pip install datasets"
        ) from None
    try:
        data = datasets.load_dataset(repository, config, split=split)
    except Exception as error:  # The Hub's failures share no base class.
        raise InputError(
            f"Could not load {name} from the Hub ({error}). Check the name and the connection, "
            "or download the files and give their path."
        ) from error
    if split is None:
        if len(data) > 1:
            raise InputError(
                f"{name} has the splits {listing(data)}. "
                f"Name one, as in hf:{repository}:{config or ''}:{next(iter(data))}."
            )
        (data,) = data.values()
    return read_dataset(data, name)


def _address(name: str) -> tuple[str, str | None, str | None]:
    """Split a Hub name into its repository, configuration and split."""
    full = SHORT_NAMES.get(name) or re.sub(r"^mmlu:([\w-]+)$", r"hf:cais/mmlu:\1:test", name)
    if not (parts := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?::([^:]*))?(?::(.+))?", full)):
        raise InputError(
            f"{name!r} is not a Hub name. Write mmlu:SUBJECT or hf:OWNER/NAME[:CONFIG[:SPLIT]]."
        )
    return parts[1], parts[2] or None, parts[3]
