"""Explanations of the terms and statistics that several reports use."""

from analysis.report.document import Section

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


def section(*explanations: str) -> Section:
    return Section("How to read this report", explanations)
