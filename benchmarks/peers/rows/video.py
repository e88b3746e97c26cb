"""Loading clips from the cache, beside decoding one for each question."""

import sys

import numpy as np
from common import measure

from peers.environments import script
from peers.record import Bench, Comparison, Side


def loading(bench: Bench) -> Comparison:
    given = bench.data / "msvd-qa", bench.size(128, 2), bench.cores
    _, peer, ours = (  # the first fills the cache
        measure(bench.work, mode, sys.executable, script("clips"), mode, *given)
        for mode in ("cached", "decoded", "cached")
    )
    theirs, own = (np.load(each.folder / "clips.npy") for each in (peer, ours))
    return Comparison(
        Side(peer.result["seconds"], peer.megabytes, f"{theirs.mean():.1f}"),
        Side(ours.result["seconds"], ours.megabytes, f"{own.mean():.1f}"),
        f"mean pixel; {(theirs == own).mean():.0%} are equal",
    )
