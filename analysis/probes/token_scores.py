"""Score transcripts with a probe of tokens: as wholes, part by part, and token by token."""

import numpy as np
import pandas as pd
import xarray as xr

import store
from analysis.probes.detectors import pooled_logits, token_outputs
from analysis.stats.intervals import Bootstrap, enough_of_each, interval, stacked
from store.tokens import TokenActivations


def scored(probe: store.TokenProbe, cube: xr.Dataset) -> tuple[xr.Dataset, xr.Dataset]:
    """Return each prompt's logits, and the tokens that the probe read with their scores."""
    outputs, stored = token_outputs(probe, cube), TokenActivations(cube, probe.parts)
    tokens = stored.tokens.drop_dims(["layer", "dim"], errors="ignore")
    tokens = tokens.drop_vars(list(tokens.data_vars)).load()
    each = [probe.per_token(own) for own in outputs]
    for name in each[0] if each else ():
        tokens[name] = "token", np.concatenate([own[name] for own in each])

    parts = np.split(tokens["part"].values, stored.offsets[1:-1])
    present = [part for part in probe.parts if (tokens["part"] == part).any()]
    alone = [
        pooled_logits(probe, (own[at == part] for own, at in zip(outputs, parts, strict=False)))
        for part in present
    ]
    prompts = {
        "logit": ("prompt", pooled_logits(probe, outputs)),
        "tokens_read": ("prompt", stored.counts),
        "part_logit": (("prompt", "part"), np.reshape(alone, (len(present), len(outputs))).T),
    }
    return xr.Dataset(prompts, {"part": present}), tokens


def by_part(scores: xr.Dataset, items: np.ndarray, labels: np.ndarray) -> xr.Dataset:
    """Return each part's AUROC, over the labelled prompts that have it."""
    bootstrap, found = Bootstrap(items, 0), {}
    for part in scores["part"].values:
        logits = scores["part_logit"].sel(part=part).values
        known = np.where(np.isnan(logits), -1, labels)
        draws = bootstrap.undefined
        if enough_of_each(items, known):
            draws = bootstrap.auroc(known, np.nan_to_num(logits))
        found[part] = xr.Dataset(
            {"part_auroc": interval(draws), "part_prompts": (known >= 0).sum()}
        )
    return stacked(found, "part")


def as_table(scores: xr.Dataset) -> pd.DataFrame:
    """Return a row for each prompt, with a column for the logit of each part."""
    if "part_logit" in scores:
        alone = {
            f"{part}_logit": scores["part_logit"].sel(part=part) for part in scores["part"].values
        }
        scores = scores.assign({name: one.variable for name, one in alone.items()})
        scores = scores.drop_dims("part").drop_vars("transcript_parts", errors="ignore")
    return scores.to_dataframe().reset_index()
