"""A probe's result, told."""

from typing import Any

import xarray as xr

from analysis.report.document import Document, Section, Table, number, plain, score

_BASELINES = {"keyword": "Keyword rule", "bag_of_words": "Bag of words", "length": "Length"}


def document(result: xr.Dataset) -> Document:
    main = result.sel(position=result.attrs["position"])
    task = "The {method} probe reads {label!r} at position {position}".format(**result.attrs)
    headline = f"{task} with AUROC {score(main['nested_auroc'])}. {_against_chance(main)}"
    return Document(headline, [_layers(main), _comparison(result, main)])


def _against_chance(main: xr.Dataset) -> str:
    shuffled, p = main["nested_shuffled_auroc"], float(main["nested_p_value"])
    if not shuffled.size:
        return "No shuffles were run, so it has not been tested against chance."
    finding = "That is above chance" if p <= 0.05 else "That cannot be told from chance"
    if shuffled.size < 19:
        finding = "It takes 19 shuffles to test that against chance"
    return (
        f"{finding}: {shuffled.size} shuffles of the labels score {number(shuffled.mean())} "
        f"({number(shuffled.min())} to {number(shuffled.max())}), p = {p:.3f}."
    )


def _layers(main: xr.Dataset) -> Section:
    rows = [
        [
            f"{int(row['layer'])}{' *' if row['like_best'] else ''}",
            score(row["auroc"]),
            score(row["accuracy"]),
            number(row["cohens_d"], ".2f"),
            number(row["shuffled_auroc"].mean()) if row.sizes["shuffle"] else "n/a",
            number(row["p_value"]),
        ]
        for row in (main.sel(layer=layer) for layer in main["layer"])
    ]
    note = (
        f"* {int(main['like_best'].sum())} of {len(rows)} layers cannot be told from the best, "
        f"layer {int(main['best_layer'])}. Picking the best row flatters it, so the headline "
        f"picks a layer inside each fold: {', '.join(map(str, main['nested_layer'].values))}."
    )
    header = ["Layer", "AUROC", "Accuracy", "d", "Shuffled", "p"]
    title = f"By layer: {main.sizes['prompt']} prompts in {len(set(main['item_id'].values))} items"
    return Section(title, [Table(header, rows), note])


def _comparison(result: xr.Dataset, main: xr.Dataset) -> Section:
    rows = [
        [f"Probe at {position}", score(result["nested_auroc"].sel(position=position)), ""]
        for position in result["position"].values
    ]
    for name, title in _BASELINES.items():
        rival = main.sel(baseline=name)
        rows.append([title, score(rival["baseline_auroc"]), score(rival["baseline_gap"], "+.3f")])
    if "held_out_auroc" in result:
        rows.append(["Probe on the held-out set", score(result["held_out_auroc"]), ""])
    return Section("Beside the baselines", [Table(["Reader", "AUROC", "The probe's lead"], rows)])


def summary(result: xr.Dataset) -> dict[str, Any]:
    main = result.sel(position=result.attrs["position"])

    def scores(row: xr.Dataset, prefix: str = "") -> dict[str, Any]:
        names = ("auroc", "accuracy", "cohens_d", "p_value")
        shuffled = row[f"{prefix}shuffled_auroc"]
        spread = {
            how: plain(getattr(shuffled, how)()) for how in ("mean", "min", "max") if shuffled.size
        }
        return {**{name: plain(row[prefix + name]) for name in names}, "shuffled": spread}

    def each(name: str, dim: str, source: xr.Dataset = main) -> dict[str, Any]:
        return {str(key): plain(source[name].sel({dim: key})) for key in source[dim].values}

    layers = (main.sel(layer=layer) for layer in main["layer"])
    found = {
        "status": "ok",
        **result.attrs,
        "prompts": result.sizes["prompt"],
        "items": len(set(result["item_id"].values)),
        "layers": [
            {"layer": int(row["layer"]), **scores(row), "like_best": bool(row["like_best"])}
            for row in layers
        ],
        "best_layer": int(main["best_layer"]),
        "nested": {**scores(main, "nested_"), "layers": plain(main["nested_layer"])},
        "positions": each("nested_auroc", "position", result),
        "baselines": each("baseline_auroc", "baseline"),
        "baseline_gaps": each("baseline_gap", "baseline"),
    }
    if "held_out_auroc" in result:
        found["held_out"] = {n: plain(result[f"held_out_{n}"]) for n in ("auroc", "accuracy")}
    return found
