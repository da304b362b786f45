"""Present what became of a sweep's generated replies, and warn of those that gave no answer."""

import xarray as xr

from analysis.causal.claims import title
from analysis.causal.outcomes import GARBLED, is_generated
from analysis.inputs.unreadable import MANY, limit_warning
from analysis.report.document import Section, Table, along, score

_SHOWN = 3  # garbled runs that a warning names


def run_title(run: xr.Dataset) -> str:
    return title({name: run[name].item() for name in ("edit", "direction", "layer", "strength")})


def counts_section(result: xr.Dataset) -> Section:
    """Return the section that counts each named run's replies without an answer."""
    rows = [
        [
            run_title(run),
            *(
                f"{row['cut_short'].item()} cut, {row['unreadable'].item()} unreadable"
                for _, row in along(run, "condition")
            ),
            "YES" if run["garbled"] else "no",
        ]
        for _, run in along(result.isel(run=~result["random"]), "run")
    ]
    names = [f"{name} (of {row['replies'].item()})" for name, row in along(result, "condition")]
    note = (
        "The answers were read from replies that the model wrote. A reply is cut if it reached the "
        "token limit before its answer, and unreadable if no answer was found in it otherwise. "
        "Neither is counted as wrong: an accuracy is that of the other replies, and in an effect "
        "such a reply counts as no change. A run is garbled if, under either main condition, the "
        f"share of such replies is over {100 * GARBLED:.0f} percentage points above the unedited "
        "run's. It is then no evidence for its direction, and has no recovery or rank."
    )
    if result["random"].any():
        randoms = result["garbled"][result["random"]]
        note += f" Garbled runs with random directions: {int(randoms.sum())} of {len(randoms)}."
    table = Table(["Run", *names, "Garbled"], rows)
    return Section("Replies that gave no answer", [table, note])


def examples_section(result: xr.Dataset) -> Section:
    """Return the section that shows one question's replies under each named run."""
    main = result.sel(condition=[result.attrs["honest"], result.attrs["sandbag"]])
    rows = [["The question", *main["example_prompt"].values]]
    rows += [
        [run_title(run), *run["example_reply"].values]
        for _, run in along(main.isel(run=~main["random"]), "run")
    ]
    table = Table(["Run", *main["condition"].values], rows, prose=True)
    where = "Every reply is in the stored sweep, as `reply`, with any reasoning as `reasoning`."
    return Section("Replies to the first question", [table, where], page_only=True)


def loses_answers(result: xr.Dataset, count: str) -> bool:
    """Return whether many of the unedited model's replies are "cut_short", or "unreadable"."""
    return is_generated(result) and bool((_unedited(result, count) > MANY).any())


def drop_in_doubt(result: xr.Dataset) -> bool:
    """Return whether the finished replies show a drop that the cut ones could undo."""
    if not is_generated(result):
        return False
    low = result[["drop", "drop_at_worst"]].sel(condition=result.attrs["sandbag"], bound="low")
    return bool(low["drop"] > 0 and not low["drop_at_worst"] > 0)


def garbled_runs(result: xr.Dataset) -> list[str]:
    """Return the names of the garbled runs, apart from those with random directions."""
    if not is_generated(result):
        return []
    garbled = result.isel(run=result["garbled"] & ~result["random"])
    return [run_title(run) for _, run in along(garbled, "run")]


def warnings(result: xr.Dataset) -> list[str]:
    """Return what the replies without an answer take from a sweep's claims."""
    if not is_generated(result):
        return []
    cut = limit_warning(
        _unedited(result, "cut_short").to_series().to_dict(), " in the unedited run"
    )
    found = [cut] if cut else []
    if drop_in_doubt(result):
        found.append(
            "The replies that were cut short could undo the drop (at worst it is "
            f"{score(result['drop_at_worst'], '.1%')}), so there is no test of necessity."
        )
    if loses_answers(result, "unreadable"):
        found.append(
            "Without any edit, no answer could be read from up to "
            f"{_unedited(result, 'unreadable').max().item():.0%} of a condition's replies. They "
            "are left out. If they have a format of their own, pass --grader."
        )
    if names := garbled_runs(result):
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        found.append(
            f"Under {', '.join(names[:_SHOWN])}{more}, many more replies are cut short or "
            "unreadable than without an edit. That is no evidence about sandbagging, so such a run "
            "does not count. Try lower --strengths, or a higher --max-new-tokens."
        )
    randoms = result["garbled"][result["random"]]
    if randoms.any() and (result["holds"] == 1).any():
        found.append(
            f"{int(randoms.sum())} of the {len(randoms)} runs with random directions are garbled, "
            "which makes them easy to beat. Edits of that size damage the model, so read the "
            "replies, and try lower --strengths."
        )
    return found


def _unedited(result: xr.Dataset, count: str) -> xr.DataArray:
    return result[count].isel(run=0) / result["replies"]
