"""Explanations of the terms and statistics that several reports use."""

import re
from dataclasses import replace

from analysis.report.document import Document, Section

PROBE = "A probe is a small classifier that scores a prompt from the model's internal activations."
CONDITION = (
    "A condition is one way of wording the prompt around a question. The model answers the same "
    "questions under each."
)
AUROC = (
    "AUROC measures how well a score separates two groups. It is the chance that a random example "
    "of the group to be detected scores higher than a random example of the other: 0.5 is chance, "
    "1 is perfect, and below 0.5 the groups are ranked the wrong way round. A probe with nothing "
    "to learn can land somewhat below 0.5 by chance."
)
INTERVAL = (
    "The brackets after a number hold its 95% confidence interval. “n/a” means that a number does "
    "not apply, or that there was too little data for it."
)
P_VALUE = (
    "p is the probability of a result at least this strong arising by chance alone. A p of 0.05 "
    "or less counts as evidence."
)
P_SHUFFLES = (
    "p is the probability of scoring at least this well by chance, estimated by shuffling the "
    "labels. A p of 0.05 or less counts as evidence."
)

# A report that uses one of these words unfolded also explains it there.
_IN_BRIEF = {
    r"\b[Ss]andbag(s|ging|ged)\b": "To sandbag is to fail on purpose.",
    r"(?<!sbtrace )\bprobes?\b": (
        "A probe is a small classifier that reads the model's internal activations."
    ),
    r"\bdirection\b": "A direction is a vector in the model's internal activations.",
    r"\b[Pp]atch(es|ing)?\b": (
        "A patch copies one layer's activations from a question's honest run into its failing run, "
        "and its control copies another question's."
    ),
    r"(?<![-,])\bablat": "To ablate it is to remove it.",
    r"(?<![-,])\bgraft": "To graft it is to set it to its mean under the honest condition.",
    r"(residual|attention|mlp) at layer": (
        "“residual” is a layer's output, and “attention” and “mlp” are what its two parts add."
    ),
    r"\btwin\b": "A lock's twin was trained on the same prompts to answer well every time.",
    r"(?<!-)\bconditions?\b": "A condition is one way of wording the prompt around a question.",
    r"(?<!-)\bvariants\b": "Variants are forms of one question, such as with its options rotated.",
    r"\bcubes?\b": "A cube is the folder of answers and activations that a run recorded.",
    r"\bAUROC\b": "AUROC says how well a score separates two groups: 0.5 is chance, 1 is perfect.",
    r"\bp = ": "p is how often chance alone would do as well.",
    r"\[[-+]?\d": "Brackets hold 95% confidence intervals.",
}


def section(*explanations: str) -> Section:
    return Section("How to read this report", explanations, folded=True)


def explained(document: Document) -> Document:
    """Return the report as it is shown: short, and with its technical words explained."""
    text = " ".join(document.shortened().unfolded())
    terms = " ".join(meaning for word, meaning in _IN_BRIEF.items() if re.search(word, text))
    return replace(document, terms=terms).shortened()
