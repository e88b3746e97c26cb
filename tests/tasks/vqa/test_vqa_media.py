"""Sampling and decoding."""

import io
import select
import socket
import struct
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from harness import shared
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from raytrain.tasks.vqa.data import media
from raytrain.tasks.vqa.data.media import BadMediaError, clip_indices, decode

SAMPLER = partial(clip_indices, length=5, scales=[3])
NOISE = np.random.default_rng(0).integers(2, size=(48, 32), dtype=np.uint8) * 255


def test_sampling_by_hand():
    assert SAMPLER(60) == [[2, 6, 10, 14, 18], [22, 26, 30, 34, 38], [42, 46, 50, 54, 58]]
    assert clip_indices(20, 5, [1, 2]) == [
        [2, 6, 10, 14, 18],
        [1, 3, 5, 7, 9],
        [11, 13, 15, 17, 19],
    ]
    assert SAMPLER(2) == [[0, 0, 0, 1, 1]] * 3


@given(st.integers(1, 2000), st.integers(1, 40))
def test_one_clip_has_a_frame_of_each_equal_part_of_the_video(frames, length):
    [clip] = clip_indices(frames, length, [1])
    for part, frame in enumerate(clip):
        assert part * frames / length - 1 < frame < (part + 1) * frames / length


@given(st.integers(1, 2000), st.integers(1, 9), st.lists(st.integers(1, 6), min_size=1, max_size=3))
def test_clips_are_whole_ordered_and_inside_the_video(frames, length, scales):
    clips = np.array(clip_indices(frames, length, scales))
    assert clips.shape == (sum(scales), length)
    assert 0 <= clips.min() <= clips.max() < frames
    assert (np.diff(clips) >= (frames >= length)).all()


def video(container, codec, frames=60):
    """Frame n has grey level 4n in its left half."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as output:
        stream = output.add_stream(codec, Fraction(10), width=64, height=48, bit_rate=2_000_000)
        for number in range(frames):
            pixels = np.zeros((48, 64, 3), np.uint8)
            pixels[:, :32] = 4 * number
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
    return buffer.getvalue()


def image(picture, kind, **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def animation(kind):
    frames = [Image.new("RGB", (64, 48), (4 * number,) * 3) for number in range(60)]
    for number, frame in enumerate(frames):  # so that most of the file is pixels, as in a real one
        frame.paste(Image.fromarray(np.roll(NOISE, number)), (32, 0))
    return image(frames[0], kind, save_all=True, append_images=frames[1:])


def read(data, size=16):
    return decode(io.BytesIO(data), size, SAMPLER)


MAKERS = {
    "mp4": partial(video, "mp4", "mpeg4"),
    "avi": partial(video, "avi", "mpeg4"),
    "webm": partial(video, "webm", "libvpx"),
    "gif": partial(animation, "GIF"),
    "png": partial(animation, "PNG"),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_the_sampled_frames_are_the_right_ones(kind):
    decoded = read(MAKERS[kind]())
    levels = decoded.frames[decoded.clips][:, :, 8, 2, 1]
    assert np.round(levels / 4).tolist() == SAMPLER(60)


@pytest.mark.parametrize(
    ("name", "length"), [("flower.webm", 150), ("tree.avi", 68), ("carphone_distorted.mp4", 120)]
)
def test_frames_are_counted_whatever_the_header_says(name, length):
    decoded = read((shared("clips") / name).read_bytes())
    assert (decoded.length, decoded.frames.shape) == (length, (15, 16, 16, 3))


def test_a_still_is_stored_once_upright_and_with_its_depth():
    picture = Image.new("RGB", (40, 20))
    picture.paste("white", (0, 0, 20, 20))
    (exif := Image.Exif())[0x0112] = 6  # to be turned clockwise, so the left becomes the top
    [frame] = read(image(picture, "JPEG", exif=exif)).frames
    assert frame[1].min() > 240 > 15 > frame[-2].max()
    deep = Image.fromarray(np.tile(np.linspace(300, 4000, 16).astype(np.uint16), (16, 1)))
    assert len(np.unique(read(image(deep, "PNG")).frames)) == 16


def test_a_tag_that_is_not_utf_8_does_no_harm():
    data = video("matroska", "mpeg4")
    assert b"Lavf" in data
    assert (read(data.replace(b"Lavf", b"caf\xe9")).frames == read(data).frames).all()


def test_a_phone_s_video_is_upright():
    data = bytearray(video("mp4", "mpeg4"))
    matrix = data.index(b"tkhd") + 44  # the track's display matrix becomes a quarter turn
    struct.pack_into(">5i", data, matrix, 0, 1 << 16, 0, -1 << 16, 0)
    frame = read(bytes(data)).frames[-1]
    assert frame[1].min() > 200 > 15 > frame[-2].max()


@pytest.mark.parametrize("kind", MAKERS)
def test_a_file_that_is_cut_short_is_refused(kind):
    data = MAKERS[kind]()
    with pytest.raises(BadMediaError):
        read(data[: len(data) * 4 // 5])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "cannot be decoded"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "cannot be decoded as an image or a video"),
        (image(Image.effect_noise((99, 99), 50), "JPEG")[:900], "cannot be decoded"),
        (image(Image.new("1", (9000, 9000)), "PNG"), "9000×9000, over the limit"),
        (b"GIF89a\xff\xff\xff\xff" + bytes(40), "65535×65535, over the limit"),
    ],
    ids=range(6),
)
def test_bad_media_is_refused(data, message):
    with pytest.raises(BadMediaError, match=message):
        read(data)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_budget_counts_the_pixels_of_all_frames(kind):
    data, pixels = MAKERS[kind](), 60 * 64 * 48
    assert decode(io.BytesIO(data), 16, SAMPLER, pixels).length == 60
    with pytest.raises(BadMediaError, match="pixels in all its frames"):
        decode(io.BytesIO(data), 16, SAMPLER, pixels - 1)


PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile own.ts\n",
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{target}\n#EXT-X-ENDLIST\n",
}


@pytest.mark.parametrize("formats", [media.CONTAINERS, f"{media.CONTAINERS},concat,hls"])
@pytest.mark.parametrize("kind", PLAYLISTS)
def test_a_playlist_opens_no_file_and_no_url_even_if_its_format_gets_in(kind, formats, monkeypatch):
    monkeypatch.setattr(media, "CONTAINERS", formats)
    Path("own.ts").write_bytes(video("mpegts", "mpeg2video", frames=6))
    assert read(Path("own.ts").read_bytes()).length == 6
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in ("own.ts", f"http://127.0.0.1:{server.getsockname()[1]}/own.ts"):
            playlist = io.BytesIO(PLAYLISTS[kind].format(target=target).encode())
            playlist.name = "list.m3u8"  # FFmpeg goes by the name too
            with pytest.raises(BadMediaError, match="cannot be decoded"):
                decode(playlist, 16, SAMPLER)
        assert not select.select([server], [], [], 0)[0]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda pixels: pixels.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1)),
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
    ],
)
def test_a_mirrored_video_is_decoded_as_a_player_shows_it(matrix, shown):
    buffer, pixels = io.BytesIO(), np.zeros((48, 48, 3), np.uint8)
    pixels[:12, :30] = 255
    with av.open(buffer, "w", "mp4") as output:
        stream = output.add_stream("mpeg4", Fraction(10), width=48, height=48)
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
    data, (a, b, c, d) = bytearray(buffer.getvalue()), (each << 16 for each in matrix)
    plain = read(bytes(data)).frames[0]
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    np.testing.assert_array_equal(read(bytes(data)).frames[0], shown(plain))
