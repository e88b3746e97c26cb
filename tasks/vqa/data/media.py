"""Decoding a video or an image, and sampling its frames by LRCE's multi-segment scheme."""

import errno
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple, TypeAlias

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageSequence, UnidentifiedImageError

from raytrain.data.images import DAMAGE, MAX_PIXELS, as_shown
from raytrain.errors import UsageError

from ..config import VideoData

Pixels: TypeAlias = NDArray[np.uint8]
Sampler: TypeAlias = Callable[[int], list[list[int]]]
MAX_FRAMES = 1_000_000
IMAGES = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM")
# Only containers that hold their own frames: a playlist could name other files, or URLs.
CONTAINERS = "gif,mov,mp4,avi,matroska,webm,mpeg,mpegts,ogg,flv,asf"
# Before version 19, which dropped the option, PyAV refuses a file whose tags are not UTF-8.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}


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


class BadMediaError(Exception):
    pass


class Span(NamedTuple):
    """A part of a video, in seconds or in frames that count from 0."""

    start: float
    end: float
    in_frames: bool = False
    rate: float | None = None
    """Frames a second, for a folder of frames."""

    @classmethod
    def of(
        cls, start: float | None, end: float | None, unit: str, rate: float | None = None
    ) -> "Span | None":
        if start is None and end is None:
            return None
        first, last = float(start or 0), math.inf if end is None else float(end)
        if last < first:
            raise UsageError(f"the segment ends at {last:g}, before its start at {first:g}")
        scale = 1000 if unit == "milliseconds" else 1
        return cls(first / scale, last / scale, unit == "frames", rate)


def frames_within(span: Span, times: NDArray[np.float64]) -> range:
    """Return the frames that a segment shows. `times` has their starts, then the end."""
    length, tiny = len(times) - 1, 1e-6
    if span.in_frames:
        first, stop, extent = int(span.start), int(min(span.end + 1, length)), f"{length:,} frames"
    else:
        first = int(np.searchsorted(times, span.start + tiny)) - 1
        stop, extent = int(np.searchsorted(times[:-1], span.end - tiny)), f"{times[-1]:g} s"
    if not 0 <= first < length:
        raise BadMediaError(
            f"has no segment from {span.start:g} on, as it lasts {extent}. Check data.time_unit, "
            "or set data.segments=false for clips that are cut already"
        )
    return range(first, max(stop, first + 1))


@dataclass(frozen=True)
class Decoded:
    frames: Pixels
    """(distinct frames, size, size, 3), RGB."""
    clips: NDArray[np.intp]
    """(clips, frames in a clip): rows of `frames`."""
    length: int
    """The true number of frames."""


def decode(
    file: IO[bytes], size: int, sampler: Sampler, budget: float = math.inf, span: Span | None = None
) -> Decoded:
    """Decode a seekable file, whose kind is told from its contents. Nothing else is opened.

    `budget` is the most pixels that all its frames may have together. A still ignores `span`.
    """
    try:
        try:
            image = Image.open(file, formats=IMAGES)
        except UnidentifiedImageError:
            length, frames = _video(file, size, sampler, budget, span)
        else:
            length, frames = _image(image, size, sampler, budget, span)
    except Image.DecompressionBombError:
        raise _too_large("") from None
    except av.FFmpegError as error:
        if error.errno == errno.EINVAL:  # "Invalid argument", for a format that is not allowed
            raise BadMediaError("cannot be decoded as an image or a video") from None
        raise BadMediaError(f"cannot be decoded ({error.strerror})") from None
    except DAMAGE as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # the disk's, not the file's
            raise
        raise BadMediaError(f"cannot be decoded ({error})") from None
    numbers = sorted(frames)
    clips = np.searchsorted(numbers, np.array(sampler(length)))
    return Decoded(np.stack([frames[number] for number in numbers]), clips, length)


def _too_large(shape: str) -> BadMediaError:
    return BadMediaError(f"has frames{shape} over the limit of {MAX_PIXELS:,} pixels")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _too_large(f" of {width}×{height},")


def _check_length(frames: int, pixels: int, budget: float) -> None:
    if frames > MAX_FRAMES:
        raise BadMediaError(f"is over the limit of {MAX_FRAMES:,} frames")
    if pixels > budget:
        raise BadMediaError(f"is over the limit of {budget:,} pixels in all its frames")


def _wanted(length: int, sampler: Sampler) -> set[int]:
    return {number for clip in sampler(length) for number in clip}


def _stretched(grey: NDArray[Any]) -> NDArray[Any]:
    """A scan uses a small part of its range."""
    grey = np.nan_to_num(grey.astype(np.float64))
    return np.asarray(((grey - grey.min()) * 255 / (np.ptp(grey) or 1)).round())


def _image(
    image: Image.Image, size: int, sampler: Sampler, budget: float, span: Span | None
) -> tuple[int, dict[int, Pixels]]:
    _check_size(*image.size)
    animated = image.format in ("PNG", "WEBP")  # a JPEG's or TIFF's further frames are not time
    length = getattr(image, "n_frames", 1) if animated else 1
    _check_length(length, length * image.width * image.height, budget)
    frames, part = {}, range(length)
    if span and length > 1:
        part = frames_within(span, np.cumsum([0, *map(_seconds, ImageSequence.Iterator(image))]))
    for number in sorted(_wanted(len(part), sampler)):
        image.seek(part[number])
        frame = as_shown(image, _stretched).resize((size, size), Image.Resampling.BILINEAR)
        frames[number] = np.asarray(frame)
    return len(part), frames


def _seconds(frame: Image.Image) -> float:
    frame.load()  # which tells a WebP frame's duration
    return float(frame.info.get("duration") or 100) / 1000


@contextmanager
def _container(file: IO[bytes]) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    if not file.seek(0, 2):
        raise BadMediaError("is empty")
    file.seek(0)
    # The bytes come through `file`. With no protocol, a reference inside them leads nowhere.
    limits = {"max_pixels": str(MAX_PIXELS)}
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none", **limits}
    with av.open(file, "r", options=options, **ANY_TAGS) as container:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise BadMediaError("has no video that can be decoded")
        stream = container.streams.video[0]
        _check_size(stream.codec_context.width, stream.codec_context.height)
        stream.codec_context.thread_count = 1  # files are decoded side by side
        stream.codec_context.options = limits  # a later frame may be larger than the header says
        yield container, stream


def _check_gif(file: IO[bytes], head: bytes, budget: float) -> None:
    """FFmpeg hides the size of a GIF that is too large, and plays a cut one without complaint."""
    _check_size(int.from_bytes(head[6:8], "little"), int.from_bytes(head[8:10], "little"))
    file.seek(-2, 2)
    if file.read() != b"\0;":  # no end mark, which some intact files lack too
        file.seek(0)
        for count, frame in enumerate(ImageSequence.Iterator(Image.open(file, formats=["GIF"])), 1):
            _check_length(count, count * frame.width * frame.height, budget)
            frame.load()


def _check_matroska(file: IO[bytes], head: bytes) -> None:
    """It plays a cut WebM too, whose segment says how long it should be (RFC 8794, section 4)."""
    before, _, rest = head.partition(b"\x18\x53\x80\x67")
    if rest and rest[0]:
        width = 9 - rest[0].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(rest[:width]) & unknown
        if size != unknown and file.seek(0, 2) < len(before) + 4 + width + size:
            raise BadMediaError("is cut short")


def _video(
    file: IO[bytes], size: int, sampler: Sampler, budget: float, span: Span | None
) -> tuple[int, dict[int, Pixels]]:
    """Headers lie about length. Packets are cheap to count and mostly right; decoding decides."""
    file.seek(0)
    if (head := file.read(256)).startswith(b"GIF8"):
        _check_gif(file, head, budget)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        _check_matroska(file, head)
    guess, stamps, lasts = 0, [], 0
    with _container(file) as (container, stream):
        area = stream.codec_context.width * stream.codec_context.height
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise BadMediaError("is cut short or damaged")
            guess += bool(packet.size)
            _check_length(guess, guess * area, budget)
            if span and packet.size and not packet.is_discard:
                stamps.append(packet.pts)
                lasts = packet.duration or lasts
        tick, rate = float(stream.time_base or 1), float(stream.average_rate or 25)
        indexed = container.format.name.startswith(("mov", "matroska"))
    if span and len(stamps) > 1:
        known = sorted(each for each in stamps if each is not None)
        if len(known) < len(stamps):
            times, indexed = np.arange(len(stamps) + 1) / rate, False
        else:
            times = (np.array([*known, known[-1] + (lasts or 1 / rate / tick)]) - known[0]) * tick
        part = frames_within(span, times)
        wanted = {part[number]: number for number in _wanted(len(part), sampler)}
        found = _seek(file, size, {known[n]: n for n in wanted}) if indexed else {}
        if len(found) < len(wanted):
            found = _pick(file, size, wanted, budget, until=max(wanted))[1]
        if not found:
            raise BadMediaError("has no frames in its segment")
        # An AVI file may count packets that decode to nothing, so its last frame is repeated.
        return len(part), {n: found.get(at, found[max(found)]) for at, n in wanted.items()}
    length, frames = _pick(file, size, _wanted(guess, sampler), budget)
    if not length:
        raise BadMediaError("has no frames")
    if length != guess:
        length, frames = _pick(file, size, _wanted(length, sampler), budget)
    return length, frames


def _as_displayed(pixels: Pixels, frame: av.VideoFrame) -> Pixels:
    """Phones store a turn or a mirroring, as a matrix that takes (x, y) to (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _scaled(frame: av.VideoFrame, size: int, scaler: VideoReformatter) -> Pixels:
    scaled = scaler.reformat(frame, size, size, "rgb24", interpolation="AREA", threads=1)
    return _as_displayed(scaled.to_ndarray().view(np.uint8), frame)


def _seek(file: IO[bytes], size: int, wanted: dict[int, int]) -> dict[int, Pixels]:
    """Decode from the key frame before a segment. `wanted` has frame numbers by timestamp."""
    frames, scaler, last = {}, VideoReformatter(), max(wanted)
    with _container(file) as (container, stream), suppress(av.FFmpegError):
        container.seek(min(wanted), stream=stream)
        for frame in container.decode(stream):
            if frame.pts in wanted:
                frames[wanted[frame.pts]] = _scaled(frame, size, scaler)
            if frame.pts is None or frame.pts >= last:
                break
    return frames


def _pick(
    file: IO[bytes], size: int, wanted: Collection[int], budget: float, until: float = math.inf
) -> tuple[int, dict[int, Pixels]]:
    frames, length, pixels = {}, 0, 0
    scaler = VideoReformatter()
    with _container(file) as (container, stream):
        for length, frame in enumerate(container.decode(stream), 1):
            _check_length(length, pixels := pixels + frame.width * frame.height, budget)
            if length - 1 in wanted:
                frames[length - 1] = _scaled(frame, size, scaler)
            if length > until:
                break
    return length, frames
