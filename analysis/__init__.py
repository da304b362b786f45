"""Analyse stored activations and answers. Nothing in this package needs a model.

A cube is an xarray Dataset of activations over (prompt, layer, position, dim), with a coordinate
for each fact about the prompts. Each analysis takes a cube, or the path of one, and returns a
labelled result. A score in a result has a `bound` dimension, which holds its estimate and the low
and high ends of its 95% interval. docs/methods.md leads to the methods and their variables.
"""

from typing import TYPE_CHECKING

from store.lazy import on_first_use

if TYPE_CHECKING:
    from analysis import figures
    from analysis.auditing.run import audit
    from analysis.auditing.scoreboard import game
    from analysis.behaviour.elicitation import elicit
    from analysis.behaviour.hidden import unlock
    from analysis.behaviour.lock_checks import lock
    from analysis.causal.effects import sweep, task_direction
    from analysis.inputs.task import Underpowered
    from analysis.probes.comparing import compare
    from analysis.probes.flagging import score
    from analysis.probes.probing import fit_probe, probe
    from analysis.probes.score_table import prompts_to_score
    from analysis.probes.transferring import transfer
    from analysis.report import write_report

__all__ = [
    "Underpowered",
    "audit",
    "compare",
    "elicit",
    "figures",
    "fit_probe",
    "game",
    "lock",
    "probe",
    "prompts_to_score",
    "score",
    "sweep",
    "task_direction",
    "transfer",
    "unlock",
    "write_report",
]

__getattr__ = on_first_use(
    __name__,
    {
        "Underpowered": "inputs.task",
        "audit": "auditing.run",
        "compare": "probes.comparing",
        "elicit": "behaviour.elicitation",
        "figures": "figures",
        "fit_probe": "probes.probing",
        "game": "auditing.scoreboard",
        "lock": "behaviour.lock_checks",
        "probe": "probes.probing",
        "prompts_to_score": "probes.score_table",
        "score": "probes.flagging",
        "sweep": "causal.effects",
        "task_direction": "causal.effects",
        "transfer": "probes.transferring",
        "unlock": "behaviour.hidden",
        "write_report": "report",
    },
)


def __dir__() -> list[str]:
    return __all__
