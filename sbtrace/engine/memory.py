"""Estimate what a pass holds in memory, and size batches and the cache of replies to the GPUs.

The sizes follow each GPU's capacity and not its free memory, so that a resumed run gets the same.
"""

from typing import NamedTuple

from sbtrace.loading import placement
from sbtrace.loading.quantization import stored_settings
from sbtrace.loading.spec import ModelSpec

BATCH_TOKENS = 4096  # wherever there is no GPU to plan for
CACHE_BYTES = 2**20  # there, for each token of a batch's budget
_FEWEST_TOKENS, _MOST_TOKENS = 512, 32_768  # A larger batch makes no GPU any faster.
_RESERVED = 3 * 2**29  # on each GPU, for CUDA itself and for one call of attention
_USABLE = 0.9  # of the rest, since memory becomes fragmented
_TOKENS_AN_ANSWER = 16  # A prompt's own tokens, beyond the prefix that it shares, are seldom fewer.
_LOGIT_COPIES = 5  # in float32, from capping, normalising, comparing and sampling


class Room(NamedTuple):
    free: int  # the bytes that are left on one GPU
    share: float  # of the weights, and so of the blocks, that it holds


def room(spec: ModelSpec) -> list[Room]:
    """Describe each GPU that holds weights. There are none if their size there is not known."""
    if not spec.options.device.startswith("cuda") or stored_settings(spec.skeleton.config):
        return []
    weights = placement.weight_bytes(spec.skeleton, str(spec.options.dtype), spec.options.quantize)
    held = placement.shares(weights, spec.options)
    if len(held) > 1 and getattr(spec.config, "tie_word_embeddings", False):
        # transformers gives the first GPU about that much more than its share.
        held[min(held)] += spec.vocabulary * spec.width * spec.value_bytes
    spare = [placement.gpu_bytes(gpu) - share for gpu, share in held.items()]
    if min(spare, default=0) <= 0:  # Some are offloaded.
        return []
    return [
        Room(max(0, int(_USABLE * (left - _RESERVED))), share / weights)
        for left, share in zip(spare, held.values(), strict=True)
    ]


def default_budget(spec: ModelSpec) -> int:
    """Return the most tokens in a batch, of which every one may be read at every layer."""
    if not (gpus := room(spec)):
        return BATCH_TOKENS
    fitting = min(gpus).free // reading_bytes(spec) // _FEWEST_TOKENS * _FEWEST_TOKENS
    return min(max(fitting, _FEWEST_TOKENS), _MOST_TOKENS)


def reading_bytes(spec: ModelSpec) -> int:
    """Return the most that a pass holds for each of its tokens."""
    read = 2 * 4 * spec.depth * spec.width  # in float32, by layer and then stacked
    return block_bytes(spec) + read + answer_bytes(spec) // _TOKENS_AN_ANSWER


def block_bytes(spec: ModelSpec) -> int:
    """Return what one block holds for each token: an MLP's inner values, and the stream."""
    return 3 * spec.value_bytes * spec.inner_width + (12 + 4 * spec.value_bytes) * spec.width


def answer_bytes(spec: ModelSpec) -> int:
    return _LOGIT_COPIES * 4 * spec.vocabulary


def fitting_replies(spec: ModelSpec, length: int, budget: int) -> int:
    """Return how many replies of this length, prompt included, can be under way at once.

    A smaller budget than the usual one gives fewer.
    """
    cache = length * spec.cache_bytes
    if not (gpus := room(spec)):
        return budget * CACHE_BYTES // cache
    usual = default_budget(spec)
    budget = min(budget, usual)
    means = 4 * 4 * spec.depth * spec.width  # their sums, the last token's, and two on the way
    fitting = min(
        (gpu.free - budget * block_bytes(spec)) / (gpu.share * cache + answer_bytes(spec) + means)
        for gpu in gpus
    )
    return int(fitting * budget / usual)
