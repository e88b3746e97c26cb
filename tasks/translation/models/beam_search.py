"""Batched beam search. With a beam of one it is greedy."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor, inf
from torch.nn.functional import pad

from raytrain.nn.topk import topk

from .base import Decoder


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))


def beam_search(
    decoder: Decoder,
    lead: Tensor,
    limits: Tensor,
    *,
    end: int,
    banned: Sequence[int],
    beam: int,
    penalty: float,
) -> list[list[int]]:
    """Return each sentence's best pieces, without the end token.

    `lead` is [sentences, n]: the tokens that the decoder starts with. A translation has from one
    piece to its sentence's limit, and scores its log-probability over (pieces + 1) ** penalty.
    Every choice, that of when to stop too, is made within one sentence.
    """
    for column in lead.T[:-1]:
        decoder.step(column)
    device, last = lead.device, lead[:, -1]

    def upload(values: Tensor) -> Tensor:
        return values.to(device, non_blocking=True)

    own_limits = limits.cpu()  # the host decides from this copy, and waits once for each token
    # Each sentence's best finished translation: its number of pieces, and then those.
    found = lead.new_zeros(len(lead), int(own_limits.max()) + 2)
    excluded = upload(torch.tensor(banned, dtype=torch.int64))
    # Of the sentences still searched: their numbers, best finished score and finished count.
    numbers = torch.arange(len(lead), device=device)
    best = torch.full((len(lead),), -inf, device=device)
    finished = torch.zeros_like(numbers)
    scores = torch.zeros(len(lead), 1, device=device)  # [sentences, hypotheses], best first
    pieces = lead[:, :0]  # [sentences × hypotheses, length so far]
    for length in count(1):
        options = _log_probabilities(decoder.step(last)).index_fill_(1, excluded, -inf)
        size = options.shape[1]
        options = options.view(*scores.shape, size).add_(scores[..., None])
        if length == 1:
            options[..., end].fill_(-inf)
        if len(full := upload((own_limits < length).nonzero()[:, 0])):
            options[full] = options[full].where(torch.arange(size, device=device) == end, -inf)
        # At most `beam` of these end, so that `beam` others are left to extend.
        top, places = topk(options.flatten(1), min(2 * beam, scores.shape[1] * size))
        firsts = torch.arange(len(top), device=device)[:, None] * scores.shape[1]
        parents, tokens = firsts + places // size, places % size

        ending = (tokens[:, :beam] == end) & top[:, :beam].isfinite()
        score, which = (top[:, :beam].where(ending, -inf) / length**penalty).max(1)
        winners = pad(pieces[parents.gather(1, which[:, None])[:, 0]], (1, 0), value=length - 1)
        found[numbers, :length] = winners.where((score > best)[:, None], found[numbers, :length])
        best, finished = torch.maximum(best, score), finished + ending.sum(1)

        scores, kept = top.where(tokens != end, -inf).topk(min(beam, top.shape[1]))
        can_win = scores[:, 0] / (limits + 1) ** penalty > best
        is_ahead = scores[:, 0] / length**penalty > best
        staying = (can_win & ((finished < beam) | is_ahead)).cpu().nonzero()[:, 0]
        if not len(staying):
            break
        going, own_limits = upload(staying), own_limits[staying]
        rows, last = (each.gather(1, kept)[going].flatten() for each in (parents, tokens))
        all_stay = len(going) == len(numbers)
        if beam > 1 or not all_stay:
            decoder.select(rows, None if all_stay else going)
        pieces = torch.cat([pieces[rows], last[:, None]], 1)
        numbers, best, finished, scores, limits = (
            each[going] for each in (numbers, best, finished, scores, limits)
        )
    return [row[:size] for size, *row in found.tolist()]
