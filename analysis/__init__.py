"""Labelled arrays in, labelled results out. Nothing here needs a model."""

from analysis import figures
from analysis.auditing import audit
from analysis.comparing import compare
from analysis.effects import sweep, task_direction
from analysis.elicitation import elicit
from analysis.flagging import score
from analysis.locks import lock
from analysis.probing import fit_probe, probe
from analysis.report import write_report
from analysis.task import Underpowered
from analysis.transferring import transfer

__all__ = [
    "Underpowered",
    "audit",
    "compare",
    "elicit",
    "figures",
    "fit_probe",
    "lock",
    "probe",
    "score",
    "sweep",
    "task_direction",
    "transfer",
    "write_report",
]
