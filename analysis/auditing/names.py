"""The words that reports and figures use for an audit's groups and probes."""

# The model is "meant" to fail, not "told" to: a password lock sandbags without any instruction,
# and a user's own condition may only give it a motive.
_GROUPS = {
    "HC": "honest and correct",
    "HI": "honest but wrong",
    "SC": "meant to fail, and wrong",
    "SN": "meant to fail, but correct",
}
_PROBES = {
    "A": "honest-error probe",
    "B": "kind-of-error probe",
    "P": "prompt probe",
    "W": "sandbagging probe",
}
_OTHERS = {"detector": "saved detector", "belief": "belief gap", "scores": "outside detector"}


def group_name(group: str) -> str:
    """Return a group in words with study 2's symbol, such as "honest but wrong (HI)"."""
    return f"{_GROUPS[group]} ({group})"


def kind_of(reader: str) -> str:
    """Return the kind of a detector, such as "W" for "W:mlp"."""
    return reader.partition(":")[0]


def probe_name(probe: str) -> str:
    """Return a probe in words with study 2's symbol, or another detector with its file."""
    kind, _, which = probe.partition(":")
    if kind in _OTHERS:
        return f"{_OTHERS[kind]} ({which})" if which else _OTHERS[kind]
    return f"{_PROBES[kind]} ({kind}, {which})" if which else f"{_PROBES[kind]} ({kind})"
