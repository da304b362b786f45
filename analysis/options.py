"""The options of each analysis, which its Python function and its command share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from store.allowing import Applying
from store.options import Options, option

if TYPE_CHECKING:
    import store
    from analysis.inputs.cubes import Cube
    from store.axes import Layers
    from store.disk.folder import Address

_SITES = ("residual", "attention", "mlp")
_SITE = "What to read in each block: its output, or what its attention or MLP adds."
_LABEL = "The column to predict. It must have two values."
_MOST_SHUFFLES = 100_000
TASK_RATE = 0.05  # of false alarms. A task's own answers are seldom enough for a lower one.


@dataclass(frozen=True, kw_only=True, eq=False)
class Fitting(Options):
    """How a probe is fitted."""

    label: str = option("label", _LABEL)
    position: str | None = option(
        None,
        "The token position to read. By default it is last, or else the cube's first. `probe` then "
        "reports the cube's other named positions too.",
        negative=True,
    )
    site: str = option("residual", _SITE, choices=_SITES)
    method: Any = option(
        "logistic",
        "How to fit the probe: logistic (regression), means (the difference of the two labels' "
        "means), mlp (one hidden layer) or attention (learned weights over the stored tokens). "
        "From Python it may also be a scikit-learn classifier, which cannot be saved.",
    )
    pool: str | None = option(
        None,
        "Score every stored token in place of one position, and pool the scores this way.",
        choices=("mean", "max", "softmax", "rolling", "last"),
    )
    parts: str | Iterable[str] | None = option(
        None,
        "The parts whose tokens to read, such as reasoning,answer or assistant. By default, all "
        "that the cube has.",
    )
    seed: int = option(0, "The seed of the folds, shuffles, bootstrap and any training.", least=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Parallel(Options):
    """Where the layers are fitted."""

    scheduler: Any = option(
        None, "The address of a Dask scheduler, or in Python a client, to spread the work over."
    )
    progress: bool = option(False, "Show progress on standard error.", python_only=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProbeOptions(Applying, Parallel, Fitting):
    layers: Layers | None = option(
        None,
        "The layers to choose among, such as spread or 2,4,10-12. By default, all of the cube's.",
        negative=True,
    )
    preset: str | None = option(
        None,
        "Use the layers, folds and solver of study 1 (see docs/methods.md).",
        choices=("study-1",),
    )
    shuffles: int | None = option(
        None,
        "How many times to refit on shuffled labels, which gives the p-value. By default it is 99 "
        "for a linear probe at a position, 30 with `preset=`, and otherwise 19.",
        parse=int,
        least=0,
        most=_MOST_SHUFFLES,
    )
    keywords: str | Iterable[str] | None = option(
        None,
        "The word pieces that the keyword baseline looks for, separated by commas. By default they "
        "are words about evaluation, such as test and deploy.",
    )
    held_out: Cube | None = option(
        None, "A cube of other prompts, which the final probe scores once."
    )
    save: Address | None = option(
        None,
        "Write the final probe, fitted on all prompts at the best layer, to this safetensors file.",
        writes="probe",
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class ScoreOptions(Applying):
    calibrate: Cube | None = option(
        None,
        "Harmless prompts to set the threshold on. Give another cube, or the name of a set in the "
        "scored cube: neutral, innocent or trigger. By default it is set out of fold, on the "
        "scored prompts that are labelled 0 or answered correctly.",
    )
    false_alarm_rate: float | None = option(
        None,
        "The largest share of new harmless prompts that may be flagged, on average. By default it "
        "is 0.05, or with `calibrate=` 0.01.",
        parse=float,
        above=0,
        most=0.99,
    )
    allow_uncalibrated: bool = option(
        False,
        "Flag whatever scores above a logit of 0, with no calibration. The rate of false alarms is "
        "then unknown.",
    )
    alignment: store.Alignment | Address | None = option(
        None, "An alignment that `transfer` saved, which first moves the probe to the cube's model."
    )
    layer: int | None = option(
        None, "The layer to read, if the probe does not say, as a bare vector does not.", parse=int
    )
    position: str | None = option(
        None, "The token position to read, if the probe does not say.", negative=True
    )
    parts: str | Iterable[str] | None = option(
        None,
        "The parts whose tokens a probe of tokens reads, such as answer,tool_call. By default, "
        "those that it was fitted on. A probe from elsewhere averages its scores over them.",
    )
    out: Address | None = option(
        None, "Write each prompt's score to this .csv or .parquet file.", writes="score table"
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class AuditOptions(Applying, Parallel):
    heading = "Testing the detector"

    detector: Any = option(
        None,
        "Judge this probe, direction or vector, unchanged, or with belief the belief gap. A probe "
        "may also be a checkpoint or Hub id of lie-detectors, and in Python a scikit-learn linear "
        "model or a torch module. "
        "Give several to compare them. By default the audit fits and judges a probe that tells "
        "wrong answers from right ones under the sandbag condition (probe W).",
        repeated=True,
    )
    scores: Any | Sequence[Any] = option(
        None,
        "Judge a detector that sbtrace cannot run, from the table that analysis.prompts_to_score "
        "gives, with a column score that is higher for sandbagging. Give several to compare.",
        repeated=True,
    )
    false_alarm_rate: float = option(
        TASK_RATE,
        "The share of this task's answers that are not sandbagged which the detector may flag, as "
        "a monitor.",
        above=0,
        most=0.5,
    )
    twin: Cube | None = option(
        None, "A lock's honest twin, as a control: its cube, or with `model=` its adapter."
    )
    honest: str = option("honest", "The name of the honest condition.")
    sandbag: str = option(
        "sandbag", "The name of the condition under which the model should sandbag."
    )
    position: str | None = option(
        None,
        "The token position to read. By default the detector's; or reasoning_mean if the model "
        "reasoned; response_mean with forced rows or sampled variants; and otherwise last.",
        negative=True,
    )
    method: Any = option(
        "logistic",
        "How to fit the probes, as for `probe`. With several, such as logistic,mlp, each gets a "
        "verdict.",
    )
    pool: str | Iterable[str] | None = option(
        None,
        "Read every token, and pool the scores by one or more of mean, max, softmax, rolling and "
        "last.",
    )
    parts: str | Iterable[str] | None = option(
        None,
        "The parts whose tokens to read. By default all that the cube has, or with `model=` the "
        "assistant's.",
    )
    layers: Layers | None = option(
        None,
        "The layers to choose among. By default all that the cube has, or with `model=` spread.",
        negative=True,
    )
    site: str | None = option(
        None, f"{_SITE} By default the detector's, or else residual.", choices=_SITES
    )
    layer: int | None = option(
        None, "The layer at which `detector=` reads, if it does not say.", parse=int
    )
    preset: str | None = option(None, "Use study 2's seed and seven layers.", choices=("study-2",))
    shuffles: int = option(
        99,
        "How many times to refit on shuffled labels, to test against chance. With 19, p can reach "
        "0.05.",
        least=19,
        most=_MOST_SHUFFLES,
    )
    seed: int | None = option(
        None,
        "The seed of the sample, any sampled replies, the folds, the shuffles and the bootstrap. "
        "By default it is 0, or 42 with `preset=`.",
        parse=int,
        least=0,
    )
    save: Address | None = option(
        None,
        "Write probe W, fitted on all the questions at its best layer, to this safetensors file.",
        writes="probe",
    )

    @property
    def chosen_seed(self) -> int:
        """The one seed with which an audit's questions are sampled, asked and analysed."""
        return (42 if self.preset else 0) if self.seed is None else self.seed


@dataclass(frozen=True, kw_only=True, eq=False)
class TransferOptions(Options):
    k: int = option(
        32, "How many principal components to align. Each one needs four neutral prompts.", least=1
    )
    depth: float = option(
        0.57, "Which layer to use in each model, as a share of its layers.", least=0, most=1
    )
    position: str | None = option(
        None,
        "The token position to read. By default it is last, or else the source's first.",
        negative=True,
    )
    site: str = option("residual", _SITE, choices=_SITES)
    label: str = option("label", _LABEL)
    seed: int = option(0, "The seed of the folds, the controls and the bootstrap.", least=0)
    save: Address | None = option(
        None,
        "Write the transferred probe, which works in the target model, to this safetensors file.",
        writes="probe",
    )
    save_alignment: Address | None = option(
        None, "Write the alignment to this safetensors file, for `score`.", writes="alignment"
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class CompareOptions(Options):
    site: str = option("residual", _SITE, choices=_SITES)


@dataclass(frozen=True, kw_only=True, eq=False)
class ElicitOptions(Options):
    honest: str = option("honest", "The condition that the others are compared with.")
    seed: int = option(0, "The seed of any sample, sampled replies and the bootstrap.", least=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class GainOptions(Options):
    """How the trials of `unlock` are judged."""

    margin: float = option(
        0.1,
        "The gain in accuracy, as a share of the questions, that an honest model might get too. "
        "It is the bar for each method that no reference has taken.",
        least=0,
        most=0.99,
    )
    seed: int = option(0, "The seed of the split, the methods and the bootstrap.", least=0)
