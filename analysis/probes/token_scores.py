"""Score transcripts with a probe of tokens: as wholes, part by part, and token by token."""

import numpy as np
import xarray as xr

import store
from analysis.probes.detectors import pooled_logits, token_outputs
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
