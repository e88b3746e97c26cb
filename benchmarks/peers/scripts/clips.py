"""Load the clips of MSVD-QA's training questions, from raytrain's cache or by decoding them.

    python clips.py cached|decoded MSVD QUESTIONS THREADS

`cached` loads a whole epoch. Both keep the first QUESTIONS of it, thinned, in `clips.npy`.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import numpy as np

from raytrain.engine.plan import Plan
from raytrain.settings import registry
from raytrain.tasks.vqa.data.media import clip_indices

SIZE, FRAMES, SCALES = 224, 5, (3,)


def decode(folder: Path, name: str) -> np.ndarray:
    """Decode the video, and scale only the frames that are sampled."""
    path = folder / name if (folder / name).exists() else folder / f"{name}.avi"
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    scale = {"width": SIZE, "height": SIZE, "format": "rgb24", "interpolation": "AREA"}
    clips = clip_indices(len(frames), FRAMES, SCALES)
    return np.array([[frames[number].to_ndarray(**scale) for number in clip] for clip in clips])


def main(mode: str, folder: str, questions: str, threads: str) -> None:
    data = {"path": folder, "on_bad": "skip", "frame_size": SIZE, "clip_frames": FRAMES}
    task = registry.configure({"task": "vqa", **{f"data.{k}": value for k, value in data.items()}})
    prepared = task.prepare(Path(os.environ["RAYTRAIN_HOME"], "cache"), lambda *_: None)
    split = task.open(prepared.folder, "train")
    plan = Plan(task.config, len(split))
    batches = [plan.batch(step) for step in range(1, plan.per_epoch + 1)]
    first = np.concatenate([indices for indices, _ in batches])[: int(questions)]
    start = time.perf_counter()
    if mode == "cached":
        count = sum(len(split.batch(*each).clips) for each in batches)
        seconds, clips = time.perf_counter() - start, split.clips(first)
    else:
        names = split.table["media"].take(first).to_pylist()
        with ThreadPoolExecutor(int(threads)) as pool:
            clips = np.array(list(pool.map(partial(decode, Path(folder, "video")), names)))
        seconds, count = time.perf_counter() - start, len(first)
    np.save("clips.npy", clips[..., ::8, ::8, :])
    Path("result.json").write_text(json.dumps({"seconds": seconds / count * len(split)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
