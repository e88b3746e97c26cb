"""Translate a file as `raytrain predict` does, and time it as ctranslate2_run.py does.

python predict_run.py RUN SOURCES
"""

import json
import sys
import time
from pathlib import Path

from raytrain.inference.model import SavedModel
from raytrain.inference.predict import InferenceModel
from raytrain.runs.run import RunDir
from raytrain.system import memory


def main(run, path):
    model, seconds = InferenceModel(SavedModel.of(RunDir(run))), []
    memory.tune_for_training()  # as the command does
    for _ in range(3):
        begun = time.perf_counter()
        texts = [each["translation"] for each in model.answers(path)]
        seconds.append(time.perf_counter() - begun)
    Path("result.json").write_text(json.dumps({"seconds": min(seconds), "hypotheses": texts}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
