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


def group_name(group: str) -> str:
    """Return a group in words with study 2's symbol, such as "honest but wrong (HI)"."""
    return f"{_GROUPS[group]} ({group})"


def probe_name(probe: str) -> str:
    """Return a probe in words with study 2's symbol. A user's own detector has no symbol."""
    return "saved detector" if probe == "detector" else f"{_PROBES[probe]} ({probe})"
