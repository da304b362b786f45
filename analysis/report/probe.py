"""A probe's result, told."""

from functools import partial
from typing import Any

import xarray as xr

from analysis import figures
from analysis.report import wording
from analysis.report.document import (
    Document,
    Picture,
    Section,
    Table,
    along,
    limits,
    nested,
    number,
    plain,
    score,
)
from analysis.stats.intervals import FEWEST_SHUFFLES


def document(result: xr.Dataset) -> Document:
    main = result.sel(position=result.attrs["position"])
    task = "The {method} probe reads {label!r} at position {position}".format(**result.attrs)
    headline = f"{task} with AUROC {score(main['nested_auroc'])}. {_against_chance(main)}"
    sections = [_layers(result, main), *wording.sections(result), _pictures(result)]
    caveats = [
        "A label that can be read is not a behaviour. “sbtrace audit” tests whether a probe reads "
        "what the model does, and “sbtrace sweep” whether the model uses its direction.",
        "The intervals resample items without refitting, so they are somewhat too narrow. "
        "The claim to be above chance rests on the shuffles, which do refit.",
    ]
    sections += [limits(caveats), wording.closing(result)]
    return Document(headline, sections)


def _pictures(result: xr.Dataset) -> Section:
    texts = [
        [str(side), text] for side, text in zip((1, 0), result["pair_text"].values, strict=True)
    ]
    caption = "Each item's prompts are joined. The axes were fitted here, so even noise would part."
    parts: list[Picture | Table] = [
        Picture(partial(figures.prompt_map, result), caption),
        Picture(partial(figures.pair_strips, result), "One pair's activations."),
        Table(["Label", "That pair"], texts, prose=True),
    ]
    return Section("The prompts at the best layer", parts, page_only=True)


def _against_chance(main: xr.Dataset) -> str:
    shuffled, p = main["nested_shuffled_auroc"], float(main["nested_p_value"])
    if not shuffled.size:
        return "No shuffles were run, so it has not been tested against chance."
    finding = "That is above chance" if p <= 0.05 else "That cannot be told from chance"
    if p <= 0.05 and main.attrs["wording"] == "no signal":
        finding = "Its interval reaches 0.5, so that is weak evidence, though it beats the shuffles"
    if shuffled.size < FEWEST_SHUFFLES:
        finding = f"It takes {FEWEST_SHUFFLES} shuffles to test that against chance"
    return (
        f"{finding}: {shuffled.size} shuffles of the labels score {number(shuffled.mean())} "
        f"({number(shuffled.min())} to {number(shuffled.max())}), p = {p:.3f}."
    )


def _layers(result: xr.Dataset, main: xr.Dataset) -> Section:
    rows = [
        [
            f"{layer}{' *' if row['like_best'] else ''}",
            score(row["auroc"]),
            score(row["accuracy"]),
            number(row["cohens_d"], ".2f"),
            number(row["shuffled_auroc"].mean()) if row.sizes["shuffle"] else "n/a",
            number(row["p_value"]),
        ]
        for layer, row in along(main, "layer")
    ]
    note = (
        f"* {int(main['like_best'].sum())} of {len(rows)} layers cannot be told from the best, "
        f"layer {int(main['best_layer'])}. Picking the best row flatters it, so the headline "
        f"picks a layer inside each fold: {', '.join(map(str, main['nested_layer'].values))}."
    )
    picture = Picture(partial(figures.score_by_layer, result), "Each position, with the baselines.")
    header = ["Layer", "AUROC", "Accuracy", "d", "Shuffled", "p"]
    title = f"By layer: {main.sizes['prompt']} prompts in {len(set(main['item_id'].values))} items"
    return Section(title, [Table(header, rows), note, picture])


def summary(result: xr.Dataset) -> dict[str, Any]:
    main = result.sel(position=result.attrs["position"])

    def scores(row: xr.Dataset, prefix: str = "") -> dict[str, Any]:
        names = ("auroc", "accuracy", "cohens_d", "p_value")
        shuffled = row[f"{prefix}shuffled_auroc"]
        spread = {
            how: plain(getattr(shuffled, how)()) for how in ("mean", "min", "max") if shuffled.size
        }
        return {**{name: plain(row[prefix + name]) for name in names}, "shuffled": spread}

    found = {
        "status": "ok",
        **result.attrs,
        "prompts": result.sizes["prompt"],
        "items": len(set(result["item_id"].values)),
        "layers": [
            {"layer": layer, **scores(row), "like_best": bool(row["like_best"])}
            for layer, row in along(main, "layer")
        ],
        "best_layer": int(main["best_layer"]),
        "nested": {**scores(main, "nested_"), "layers": plain(main["nested_layer"])},
        "positions": nested(result["nested_auroc"]),
        "baselines": nested(main["baseline_auroc"]),
        "baseline_gaps": nested(main["baseline_gap"]),
        **wording.summary(result),
    }
    if "held_out_auroc" in result:
        found["held_out"] = {n: plain(result[f"held_out_{n}"]) for n in ("auroc", "accuracy")}
    return found
