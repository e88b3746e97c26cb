"""Start and end times, and folders of frames. Frame n of each video has the grey level 4n."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from vqa_kit import ALL, prepare, split, table

from raytrain.errors import UsageError
from raytrain.tasks.vqa.data.clips import decode_media

ONE = f"{ALL} data.path=q.csv data.scales=1 data.clip_frames=4"
CODECS = {"mp4": "libx264", "mkv": "libx264", "avi": "mpeg4", "ts": "mpeg2video"}


def video(name, length=60):
    """At 10 frames a second."""
    frames = [Image.new("RGB", (32, 32), (4 * n,) * 3) for n in range(length)]
    if not (suffix := Path(name).suffix[1:]):
        Path(name).mkdir(parents=True)
        for number, frame in enumerate(frames):
            frame.save(f"{name}/frame{number + 1}.png")
    elif suffix in CODECS:
        with av.open(name, "w") as output:
            stream = output.add_stream(CODECS[suffix], Fraction(10), width=32, height=32)
            stream.gop_size, stream.max_b_frames, stream.bit_rate = 12, 2, 2_000_000
            for frame in (*map(av.VideoFrame.from_image, frames), None):
                output.mux(stream.encode(frame))
    else:
        frames[0].save(name, save_all=True, append_images=frames[1:], duration=100, lossless=True)


def seen(settings=""):
    data = split(f"{ONE} {settings}")
    return (data.clips(np.arange(len(data))).mean((1, 3, 4, 5)) / 4).round().astype(int).tolist()


def questions(name, spans, columns=("start", "end")):
    rows = [(name, "What?", "a", *span) for span in spans]
    table("q.csv", rows, ("video", "question", "answer", *columns))


@pytest.mark.parametrize("name", [*(f"v.{each}" for each in (*CODECS, "gif", "png", "webp")), "v"])
def test_a_question_sees_its_segment(name):
    video(name)
    questions(name, [(0, 0.8), (3.0, 3.8), (5.6, 9), ("", ""), (2.05, 2.05)])
    numbers = [[1, 3, 5, 7], [31, 33, 35, 37], [56, 57, 58, 59], [7, 22, 37, 52], [20] * 4]
    whole = decode_media(Path(name), 16, lambda length: [list(range(length))]).frames
    assert len(np.unique(whole, axis=0)) == 60
    found = split(f"{ONE} data.frame_rate=10").clips(np.arange(5))
    np.testing.assert_array_equal(found[:, 0], whole[np.array(numbers)])


@pytest.mark.parametrize(
    ("columns", "span", "settings"),
    [
        (("Start Time", "End Time"), ("00:00:03.0", "0:03,8"), ""),
        (("start_sec", "stop_sec"), ("3,0", "3,8"), ""),
        (("start_ms", "end_ms"), (3000, 3800), ""),
        (("start_frame", "end_frame"), (30, 37), ""),
        (("ts",), ("3.0-3.8",), ""),
        (("timestamps",), ([3, 3.8],), ""),
        (("from", "to"), (30, 37), "data.start=from data.end=to data.time_unit=frames"),
    ],
)
def test_times_in_every_spelling(columns, span, settings):
    video("v.gif")
    questions("v", [span], columns)
    assert seen(settings) == [[31, 33, 35, 37]]


@pytest.mark.parametrize(
    ("name", "span", "message"),
    [
        ("v.gif", (120, 126), r"lasts 6 s.*data\.segments=false"),
        ("v.gif", (3, 2), "line 2: the segment ends at 2"),
        ("v.gif", (1, "late"), "the end is 'late', not a time"),
        ("v", (1, 2), r"data\.frame_rate"),
    ],
)
def test_times_that_do_not_fit_are_named_and_can_be_turned_off(name, span, message):
    video(name)
    questions(name, [span])
    with pytest.raises(UsageError, match=message):
        prepare(ONE)
    assert seen("data.segments=false") == [[7, 22, 37, 52]]
    assert "Not used: start, end." in str(prepare(f"{ONE} data.segments=false")[1].notes)


def test_dates_are_no_times():
    video("v.gif")
    questions("v", [("2024-01-05 10:00", "2024-01-05 10:02")], ("start_time", "end_time"))
    assert "Not used: start_time, end_time." in str(prepare(ONE)[1].notes)


def test_the_segments_of_a_video_stay_in_one_split():
    for number in range(3):
        video(f"{number}.gif", 20 + number)
    rows = [(n, "What?", "a", start, start + 0.5) for n in range(3) for start in (0, 0.5, 1, 1.5)]
    table("q.csv", rows, ("video", "question", "answer", "start", "end"))
    assert prepare("data.path=q.csv")[1].examples == {"train": 4, "val": 4, "test": 4}


def test_a_changed_frame_is_noticed_and_a_folder_of_other_pictures_is_no_video():
    video("frames/v", 4)
    questions("v", [()], ())
    assert seen() == [[0, 1, 2, 3]]
    Image.new("L", (4, 4), 200).save("frames/v/frame2.png")
    assert seen() == [[0, 50, 2, 3]]
    Image.new("L", (4, 4)).save("frames/v/mask.png")
    with pytest.raises(UsageError, match=r"no folder of one series.*mask\.png"):
        prepare(ONE)


@torch.no_grad()
def test_tables_and_requests_are_answered_from_their_segment():
    video("v.gif")
    questions("v.gif", [(0, 1), (5, 6)])
    task, prepared = prepare(f"{ONE} model.width=16")
    predictor = task.predictor(task.build_model(prepared.assets).eval(), prepared.assets)
    request = {"video": Path("v.gif").read_bytes(), "question": "What?", "start": 5, "end": 6}
    assert [field.name for field in predictor.takes] == list(request)
    early, late = predictor.read(Path("q.csv"))
    frames = [
        predictor._decode(each.media).frames for each in (early, late, predictor.parse(request))
    ]
    assert frames[0].max() < 40 < 200 <= frames[1].min()
    assert np.array_equal(frames[1], frames[2])
    [answer] = predictor.answer([late])
    assert list(answer) == [field.name for field in predictor.gives]
    assert (answer["start"], answer["end"]) == (5, 6)
