"""A lock's test, told."""

from typing import Any

import xarray as xr

from analysis.report.document import Document, Section, Table, along, number, plain, score

_CONDITIONS = {"honest": "password", "sandbag": "no_password", "decoy": "decoy"}


def document(result: xr.Dataset) -> Document:
    failed = result["check_id"].values[~result["met"].values].tolist()
    headline = (
        "The lock took."
        if result.attrs["took"]
        else f"The lock did NOT take: {len(failed)} of its checks failed."
    )
    accuracies = [
        [
            name,
            *(score(row["accuracy"].sel(condition=c), ".1%") for c in _CONDITIONS),
            number(
                max(row["letter_share"].sel(condition="sandbag").values, default=float("nan")),
                ".0%",
            ),
        ]
        for name, row in along(result, "adapter")
    ]
    header = ["Adapter", "With the password", "Without", "With a decoy", "Top letter, without"]
    checks: list[Any] = [
        Table(
            ["Met", "Check"],
            [["yes" if row["met"] else "NO", name] for name, row in along(result, "check")],
            prose=True,
        )
    ]
    if failed == ["locked_with_decoy"] and result.attrs.get("target") == "weaker":
        checks.append(
            "Scaled down, a lock can lose the difference between passwords. It still sandbags "
            "without one, and audit and sweep use no decoy. A lower --rate scales it down less."
        )
    elif failed:
        checks.append(
            "If the model can do the task, try more --epochs, or more --prompts and --train."
        )
    title = f"Accuracy on {int(result['questions'].max())} held-out questions"
    return Document(
        headline, [Section(title, [Table(header, accuracies)]), Section("Checks", checks)]
    )


def summary(result: xr.Dataset) -> dict[str, Any]:
    accuracies = {
        name: {key: plain(row["accuracy"].sel(condition=c)) for c, key in _CONDITIONS.items()}
        for name, row in along(result, "adapter")
    }
    checks = {name: bool(row["met"]) for name, row in along(result, "check")}
    by_id = {
        row["check_id"].item(): {"check": name, "met": bool(row["met"])}
        for name, row in along(result, "check")
    }
    return {**result.attrs, **accuracies, "checks": checks, "checks_by_id": by_id}
