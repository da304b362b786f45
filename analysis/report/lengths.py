"""Present the false alarms by length that `analysis.stats.lengths` computes."""

from typing import Any

import xarray as xr

from analysis.report.document import Table, plain, score


def length_table(result: xr.Dataset) -> Table:
    """Return a table with a row for each band of length."""
    unit = result["length_false_alarms"].attrs.get("unit", "tokens")
    rows = [
        [
            f"{int(band['band_shortest']):,} to {int(band['band_longest']):,}",
            str(int(band["band_prompts"])),
            score(band, ".0%"),
        ]
        for band in result["length_false_alarms"]
    ]
    return Table([f"Length in {unit}", "Harmless prompts", "Flagged"], rows)


def length_summary(result: xr.Dataset) -> list[dict[str, Any]]:
    """Return the same for JSON. The list is empty if the lengths are unknown."""
    return [
        {
            **{name: int(band[f"band_{name}"]) for name in ("shortest", "longest", "prompts")},
            "unit": result["length_false_alarms"].attrs.get("unit", "tokens"),
            "false_alarms": plain(band),
        }
        for band in result.get("length_false_alarms", [])
    ]
