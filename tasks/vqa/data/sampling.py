"""LRCE's multi-segment sampling: which frames of a video make up its clips."""

from collections.abc import Callable, Sequence
from functools import partial

from ..config import VideoData


def clip_indices(
    frames: int, length: int, scales: Sequence[int], spread: bool = True
) -> list[list[int]]:
    """Return `sum(scales)` clips of `length` frame numbers. A short video repeats frames."""
    if frames < length:
        return [[number * frames // length for number in range(length)]] * sum(scales)
    if spread and sum(scales) == 1:  # whole strides would leave out up to half of the video
        return [[(2 * number + 1) * frames // (2 * length) for number in range(length)]]
    clips = []
    for scale in scales:
        stride = max(1, frames // length // scale)
        pool = range(stride // 2, frames, stride)
        hop = (len(pool) - length) // (scale - 1) if scale > 1 else 0
        clips += [list(pool[number * hop : number * hop + length]) for number in range(scale)]
    return clips


def sampler_of(data: VideoData) -> Callable[[int], list[list[int]]]:
    return partial(
        clip_indices, length=data.clip_frames, scales=data.scales, spread=data.spread_one_clip
    )
