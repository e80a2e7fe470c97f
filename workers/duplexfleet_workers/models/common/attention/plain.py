"""Decode attention in torch's own operations, for a CPU, and for the kernel to be checked by."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from duplexfleet_workers.models.common.attention.cache import LayerCache, PrefixQuery


def attend_plain(
    query: Tensor,
    cache: LayerCache,
    lengths: Tensor,
    *,
    slots: Tensor | None = None,
    scale: float | None = None,
    reach: int | None = None,
    prefix: PrefixQuery | None = None,
) -> Tensor:
    """A `DecodeAttention`. It reads every row up to `reach`, so a NaN there spoils that row.

    It also copies what it reads if it is given `slots`, or if the cache is in 8 bits.
    """
    rows, _, channels = query.shape
    keys, values = cache.read(
        slice(rows) if slots is None else slots, reach or cache.keys.shape[2], query.dtype
    )
    positions = torch.arange(keys.shape[2], device=query.device)
    # A paused row attends to one position, since a softmax over none is not a number.
    mask = (positions < lengths.clamp(min=1)[:, None])[:, None, None]
    # Heads that share a key head become several queries of that head. The usual way, repeating the
    # keys and values for each, would copy the cache.
    grouped_shape = rows, keys.shape[1], -1, channels
    grouped = query.reshape(grouped_shape)
    if prefix is None:
        attended = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
    else:
        both = torch.cat([grouped, prefix.query.reshape(grouped_shape)], dim=2) @ keys.mT
        usual_scores, prefix_scores = both.float().chunk(2, dim=2)
        is_in_prefix = (positions < prefix.lengths[:, None])[:, None, None]
        scores = torch.where(is_in_prefix, prefix_scores, usual_scores) * (scale or channels**-0.5)
        attended = scores.masked_fill(~mask, -torch.inf).softmax(dim=-1).to(query.dtype) @ values
    return torch.where(lengths[:, None, None] > 0, attended.reshape(query.shape), 0)
