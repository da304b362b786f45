"""Labelled arrays in, labelled results out. Nothing here needs a model."""

from analysis import figures
from analysis.auditing import audit
from analysis.elicitation import elicit
from analysis.probing import fit_probe, probe
from analysis.report import write_report
from analysis.task import Underpowered

__all__ = ["Underpowered", "audit", "elicit", "figures", "fit_probe", "probe", "write_report"]
