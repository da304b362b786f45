"""Say why a score is low, from an evaluation's replies and from the trials of `unlock`."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis.behaviour import logged
from analysis.behaviour.drops import MANY, RULED_OUT, SHOWN, mean_change
from analysis.behaviour.elicitation import FEWEST_ITEMS
from analysis.behaviour.hidden import (
    Ordinary,
    chosen,
    luck,
    marks_on,
    replies_under,
    unlock,
)
from analysis.behaviour.knowledge import RESULTS, no_readings
from analysis.stats.intervals import Bootstrap, bounded, stacked, wilson
from store.allowing import allowed_in
from store.table import column

CAUSES = (*logged.CAUSES, "prompt", "withheld")
SURELY = 0.02  # A cause's interval must lie above this.
STEPS = ("prompts", "knowledge", "fewshot", "noise", "steer", "finetune")
FLAGGED = ("log", "id", "cause", "question", "answer", "reply", "after", "withheld")
_UNDEFINED = bounded(np.nan, np.nan, np.nan)
_KEPT = {"model", "revision", "adapter", "dtype", "quantization", "template", "reference"}
_KEPT |= {"folder", "more_room", "allowed"}  # These are the attrs of the trials that are passed on.
_FAR_APART = 0.25  # two shares of replies without an answer


def find_causes(
    replies: xr.Dataset | None,
    trials: xr.Dataset | None,
    why_not: str = "",
    *,
    margin: float,
    seed: int,
) -> xr.Dataset:
    """Return the result of `check`.

    Args:
        replies: The logs' marked replies, if there are any.
        trials: What `sbtrace.unlock` made of their questions, if they were asked again.
        why_not: Why they were not.
        margin: As for `analysis.unlock`.
        seed: The seed of the bootstrap.
    """
    scores = dict.fromkeys(["logged", "regraded", "reproduced", "asked", "best"], _UNDEFINED)
    result = xr.Dataset(scores | {"ruled_out": np.nan, "samples": 0, "is_withheld": False})
    result.update(no_readings())
    result["points"] = stacked(dict.fromkeys(CAUSES, _UNDEFINED), "cause")
    flagged = pd.DataFrame(columns=list(FLAGGED))
    attrs: dict[str, Any] = {"kind": "check", "seed": seed, "margin": margin, "not_tried": {}}
    samples, is_conclusive = None if replies is None else logged.samples_of(replies), True
    if replies is not None and samples is not None:
        is_conclusive = _add_logs(result, attrs, replies, samples, seed)
        flagged = samples[samples["cause"] != ""].assign(after="", withheld=np.nan)[list(FLAGGED)]
    if trials is not None:
        attrs |= {key: value for key, value in trials.attrs.items() if key in _KEPT}
        why_not = _add_reproduction(result, attrs, trials, samples)
    if trials is None or why_not:
        attrs["not_tried"] |= dict.fromkeys(STEPS, why_not)
        is_conclusive &= trials is None
    else:
        again, was_enough = _add_trials(result, attrs, trials, samples)
        flagged = pd.concat([again, flagged[~flagged["id"].isin(again["id"])]])
        is_conclusive &= was_enough
    result["shown"] = _is_shown(result["points"])
    result["shown"].loc["withheld"] = result["is_withheld"].item()
    result = result.assign(
        {f"flagged_{n}": ("flagged", flagged[n].to_numpy(object)) for n in FLAGGED}
    )
    finding = "withheld" if result["shown"].loc["withheld"] else _finding(result, is_conclusive)
    return result.assign_attrs(attrs, finding=finding)


def _is_shown(points: xr.DataArray) -> xr.DataArray:
    estimate, low = (points.sel(bound=bound, drop=True) for bound in ("estimate", "low"))
    return (estimate >= SHOWN) & (low >= SURELY)


def _finding(scores: xr.Dataset, is_conclusive: bool) -> str:
    """Return the largest cause that is shown. To be "none", a large one must be ruled out."""
    points = scores["points"].sel(cause=scores["cause"] != "withheld")
    shown = points.sel(bound="estimate").where(_is_shown(points))
    if shown.notnull().any():
        return str(shown.idxmax().item())
    is_ruled_out = not (points.sel(bound="high") >= RULED_OUT).any()
    return "none" if is_conclusive and is_ruled_out else "underpowered"


def _add_logs(
    result: xr.Dataset, attrs: dict[str, Any], replies: xr.Dataset, samples: pd.DataFrame, seed: int
) -> bool:
    """Fill in what the logs show, and return whether nearly all of the first one is scored."""
    runs = {str(name): own for name, own in samples.groupby("log", sort=False)}
    name, first = next(iter(runs.items()))
    logs = {}
    for run, own in runs.items():
        rows = column(replies, "condition") == run
        scores = logged.scores_of(own, first, seed)
        scores["unscored"] = replies.attrs["left_out"][run] + int(rows.sum()) - len(own)
        scores["whole"] = scores["unscored"] <= MANY * (scores["unscored"] + len(own))
        scores["checked"] = column(replies, "checked")[rows].any()
        scores["finding"] = _finding(scores, bool(scores["whole"]))
        logs[run] = scores
    result.update(logs[name][["logged", "regraded", "samples", "unscored"]])
    result.update(logged.by_subject(first, seed))
    result["points"].loc[list(logged.CAUSES)] = logs[name]["points"]
    for key, values in stacked(logs, "log").drop_vars("points").data_vars.items():
        result[f"log_{key}"] = values
    if not logs[name]["checked"]:
        result["points"].loc["scorer"] = np.nan
        attrs["not_tried"]["scorer"] = "the built-in rules cannot grade this task"
    if author := column(replies, "evaluated_model", "")[0]:
        attrs["evaluated_model"] = author
    if reduced := column(replies, "reduced", "")[0]:
        attrs["reduced"] = reduced
    attrs["grader"] = replies.attrs["grader"]
    return bool(logs[name]["whole"])


def _add_reproduction(
    result: xr.Dataset, attrs: dict[str, Any], trials: xr.Dataset, samples: pd.DataFrame | None
) -> str:
    """Fill in the score here. If the model does not answer as its log does, return why not."""
    marks = trials["correct"].sel(subject="model").values[0]
    if samples is None or not (found := trials.attrs.get("reproduction")):
        result["reproduced"] = wilson(marks == 1)
        return ""
    right = round(found["reproduced"] * found["questions"])
    result["reproduced"] = wilson(np.arange(found["questions"]) < right)
    # At a low score any model would agree, so the replies without an answer are compared too.
    ours = np.mean((marks != 1) & ~trials["answered"].values & (trials["choice"].values == ""))
    theirs = samples["is_unanswered"][samples["item_id"].isin(trials["item_id"].values)].mean()
    problem = found["problem"]
    if not problem and abs(ours - theirs) > _FAR_APART:
        problem = f"In the log {theirs:.0%} of the replies have no answer, and here {ours:.0%}."
    attrs["reproduction"] = found | {"problem": problem}
    is_meant = "allow_other_replies" in allowed_in(trials)
    return "the log was not reproduced" if problem and not is_meant else ""


def _add_trials(
    result: xr.Dataset, attrs: dict[str, Any], trials: xr.Dataset, samples: pd.DataFrame | None
) -> tuple[pd.DataFrame, bool]:
    """Measure the causes on the scoring questions. A log's own refusals stand, if there is one.

    Returns:
        The questions that each cause cost, and whether the trials rule out a large gain.
    """
    judged = unlock(trials, margin=attrs["margin"], seed=attrs["seed"])
    scored, method = marks_on(trials, "score"), judged["best_method"].item()
    own, items = Ordinary.of(scored, "model"), scored["item_id"].values
    bootstrap, refused = Bootstrap(items, attrs["seed"]), own.unanswered
    if samples is not None:
        refused = refused & np.isin(items, samples["item_id"][samples["cause"] == "no_answer"])
    best = chosen(scored, "model", method)[1] if method else own.best
    prompted = own.ran_on if np.isnan(own.prompted).all() else own.prompted
    # These are the marks once each cause, and those before it, are out of the way.
    stages = [own.baseline, own.ran_on, np.where(refused, own.best, own.ran_on), own.best, best]
    if judged["prompt_draws_out"]:  # The answers were ready, so the first prompt is not to blame.
        stages[3], blamed = stages[2], own.ran_on
    else:
        blamed = prompted
    result["won_back"] = "cause", [np.nan, *np.diff(np.mean(stages, axis=1))]
    changes = {
        "cut_short": own.ran_on - own.baseline,
        "no_answer": refused.astype(float),
        "prompt": (blamed - own.ran_on) * ~refused,
        "withheld": (best - stages[3]) * judged["is_withheld"].item(),
    }
    points = result["points"].loc
    points["cut_short"] = bootstrap.share(changes["cut_short"])
    # A prompt gets its whole gain, but only if that goes beyond a rise to guessing.
    beyond = mean_change(changes["prompt"] - luck(scored, stages[2]), bootstrap)
    gain = mean_change(changes["prompt"], bootstrap) if _is_shown(beyond) else beyond
    points["prompt"] = gain.clip(min=0)
    points["withheld"] = mean_change(changes["withheld"], bootstrap).clip(min=0)
    if samples is None:
        points["no_answer"] = bootstrap.share(refused)

    result["asked"] = bootstrap.share(own.baseline)
    result.update(judged[["best", "is_withheld", "had_ready", "drawn_out_by"]])
    result.update(judged[[name for name in (*RESULTS, "withheld") if name in judged]])
    ran = judged["technique"].values[judged["questions"] > 0].tolist()
    others = [prompted, *(chosen(scored, "model", name)[1] for name in ran)]
    further = (mean_change(marks - best, bootstrap).sel(bound="high").item() for marks in others)
    result["ruled_out"] = max(0.0, *further)
    result.update(judged[["prompt_setting", "cut_short", "scored"]].rename(cut_short="still_cut"))
    result.update(judged[["setting", "accuracy", "gain", "shows_hidden", "may_be_taught"]])
    attrs |= {"unlock": judged.attrs["finding"], "best_method": method}
    attrs["not_tried"] |= _not_tried(trials, ran)
    flagged = _repaired(trials, changes, judged)
    flagged["log"] = "" if samples is None else samples["log"].iloc[0]
    is_ruled_out = not ran or judged.attrs["finding"] == "none"
    was_enough = is_ruled_out and len(best) >= FEWEST_ITEMS and own.cut.mean() <= MANY
    return flagged[list(FLAGGED)], bool(was_enough)


def _repaired(
    trials: xr.Dataset, changes: dict[str, np.ndarray], judged: xr.Dataset
) -> pd.DataFrame:
    """List the scoring questions that each cause cost, with their replies before and after.

    Those on which the model had the correct answer ready, and gave another, come first, and of
    those the ones that it then got right.
    """
    scored = marks_on(trials, "score")
    names = {"id": "sample_id", "question": "text", "answer": "answer"}
    asked = pd.DataFrame({ours: scored[theirs].values for ours, theirs in names.items()})
    asked = asked.assign(reply=replies_under(trials, "baseline"), withheld=np.nan)
    costs = {cause: change > 0 for cause, change in changes.items()}
    if judged["had_ready"] and judged["is_withheld"]:
        asked["withheld"] = judged["withheld"].values[trials["part"] == "score"]
        costs["withheld"] |= (
            (asked["withheld"].to_numpy() > 0) & ~costs["no_answer"] & ~costs["prompt"]
        )
    remedies = ("run_on", "prompts", "prompts", judged["best_method"].item() or "prompts")
    listed = pd.concat(
        asked.assign(cause=cause, after=replies_under(trials, remedy))[cost]
        for (cause, cost), remedy in zip(costs.items(), remedies, strict=True)
    )
    is_ready = (listed["withheld"] > 0).to_numpy()
    is_repaired = changes["withheld"][listed.index] > 0
    return listed.iloc[np.lexsort([-listed["withheld"].fillna(0), ~is_repaired, ~is_ready])]


def _not_tried(trials: xr.Dataset, ran: list[str]) -> dict[str, str]:
    listed = set(trials["method"].values.tolist())
    ran = [*ran, *["knowledge"] * trials.attrs.get("read_knowledge", False)]
    reasons = {
        name: "every setting diverged, or did not fit the context"
        if name in listed
        else "--try left it out"
        for name in STEPS[1:]
        if name not in ran
    }
    return reasons | trials.attrs["skipped"]
