"""A change to the media costs only itself, and what cannot fit the disk is refused first."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import needs, raytrain
from PIL import Image
from vqa_kit import ALL, ROWS, draw_clips, prepare, split, table

from raytrain.tasks.vqa.data import frames

SETTINGS = f"data.path=q.csv {ALL} data.frame_size=64"


def stored_bytes():
    return sum(file.stat().st_size for file in Path("cache").rglob("*") if file.is_file())


def clips(cache):
    return split(SETTINGS, cache=cache).clips(np.arange(37))


@pytest.mark.parametrize("more", ["", "model.freeze_video=true model.video_encoder=HUB/dinov2"])
def test_a_new_or_touched_video_costs_only_itself(more, tiny_hub, monkeypatch):
    settings, decode, decoded = (
        f"{SETTINGS} {more.replace('HUB', str(tiny_hub))}",
        frames.decode_media,
        [],
    )
    monkeypatch.setattr(frames, "decode_media", lambda *given: decoded.append(1) or decode(*given))
    draw_clips()
    table("q.csv", ROWS)
    prepare(settings)
    first = stored_bytes()
    os.utime("clips/3.gif")
    prepare(settings)
    assert (len(decoded), stored_bytes()) == (12, pytest.approx(first, rel=0.01))

    Image.new("RGB", (8, 8), "blue").save("clips/00.gif")
    table("q.csv", [*ROWS, ("clips/00.gif", "What is 1?", "a")])
    prepare(settings)
    assert len(decoded) == 13
    assert stored_bytes() < first * 1.2
    ours, anew = (
        split(settings, cache=each).batch(np.arange(37), None) for each in ("cache", "new")
    )
    assert ours.clips.equal(anew.clips)
    assert not more or ours.video.equal(anew.video)


def test_what_a_crash_left_in_the_cache_is_written_over():
    draw_clips()
    table("q.csv", ROWS[:5])
    prepare(SETTINGS)
    for file in Path("cache").glob("vqa-frames-*/*.*"):
        with file.open("ab") as torn:
            torn.write(b"[12, {")
    table("q.csv", [*ROWS, ROWS[0]])
    np.testing.assert_array_equal(clips("cache"), clips("new"))


@pytest.fixture
def small_home(home):
    home.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", home]
    needs(subprocess.run(mount, capture_output=True).returncode == 0, "the right to mount a tmpfs")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


def test_frames_and_checkpoints_that_cannot_fit_are_refused_with_both_sizes(small_home):
    draw_clips()
    table("q.csv", ROWS)
    err = raytrain(f"submit task=vqa {SETTINGS} data.frame_size=224", status=1).err
    assert "frames for 12 files needs 9.03 MB" in err
    assert "has 3.1" in err
    shutil.rmtree(small_home / "cache")

    result = raytrain("submit task=toy model.width=50000 --name run", status=1)
    assert "A checkpoint of this model needs 3.6 MB" in result.err
    assert not list(small_home.glob("runs/run/checkpoints/*"))
    out = raytrain("submit task=toy model.width=15000 train.steps=1").out
    assert "Room for 4 more checkpoints needs 4.32 MB" in out
