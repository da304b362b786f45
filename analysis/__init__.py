"""Labelled arrays in, labelled results out. Nothing here needs a model."""

from analysis import figures
from analysis.auditing.run import audit
from analysis.behaviour.elicitation import elicit
from analysis.behaviour.lock_checks import lock
from analysis.causal.effects import sweep, task_direction
from analysis.inputs.task import Underpowered
from analysis.probes.comparing import compare
from analysis.probes.flagging import score
from analysis.probes.probing import fit_probe, probe
from analysis.probes.transferring import transfer
from analysis.report import write_report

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
