"""Record the installed release's losses, scores and data fingerprints, through its commands alone.

    python tests/stored/record.py tests/stored/recording.json

It adds the cases that the file lacks, and keeps the others. To record one anew, after a change that
is meant to alter it, delete its entry first. test_recording.py holds the code to the file.
"""

import json
import platform
import re
import sys
import tempfile
from contextlib import chdir, closing
from importlib.metadata import version
from pathlib import Path

import torch
from samples import SAMPLES

from raytrain.testing.commands import Commands, start_server

COMMON = (
    "train.steps=6 train.log_every=1 train.eval_every=3 train.threads=1 train.device=cpu "
    "train.precision=fp32 train.dropout_seed=micro_batch"
)
VQA = (
    "task=vqa data.sample_videos=32 data.frame_size=16 model.width=16 model.feedforward=16 "
    "model.video_width=16 model.dropout=0.1 model.penalty=0.001 train.batch_size=10 "
    "train.micro_batches=3"
)
TRANSLATION = (
    "task=translation data.sample_pairs=70 data.val=0.05 data.vocabulary_size=200 "
    "data.max_length=40 model.width=16 model.layers=1 model.feedforward=16 model.heads=2 "
    "model.dropout=0.1 train.batch_tokens=200 train.micro_batches=3 train.clip_norm=0.5 "
    "decode.beam=2 decode.max_ratio=0.1 optim.schedule=cosine optim.warmup=2 optim.lr=0.01"
)
RECOMMENDATION = "task=recommendation data.sample_users=20 model.width=8"
SASREC = "model.name=sasrec model.dropout=0.2 optim.warmup=0"
FEDERATED = (
    "task=federated data.sample_examples=200 model.width=16 train.batch_size=6 "
    "federated.clients=5 federated.sampled=3 federated.local_steps=2"
)
RUNS = {
    "vqa": (VQA, 1),
    "translation": (TRANSLATION, 1),
    "translation-2-ranks": (TRANSLATION, 2),
    "bpr": (f"{RECOMMENDATION} model.name=bpr train.batch_size=50 optim.lr=0.01 model.l2=0.01", 1),
    "ease": (f"{RECOMMENDATION} model.name=ease train.steps=1", 1),
    "sasrec": (f"{RECOMMENDATION} {SASREC} train.batch_tokens=100", 1),
    "fedavg": (f"{FEDERATED} federated.algorithm=fedavg model.name=mlp", 1),
    "scaffold": (f"{FEDERATED} federated.algorithm=scaffold model.name=cnn model.dropout=0.1", 1),
    "episode_mem-2-ranks": (f"{FEDERATED} federated.algorithm=episode_mem model.name=mlp", 2),
    "table": ("optim.name=sgd optim.momentum=0.9 optim.weight_decay=0.01 checkpoint.average=2", 1),
}
"""Settings and ranks. The last is `rent.py`, on the sample table-csv."""


def setup():
    """All that decides how floats are rounded."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    found = (re.search(rf"^{key}\s*: (.*)", text, re.M) for key in ("model name", "model"))
    return {
        "system": f"{platform.system()} {platform.machine()} {' '.join(platform.libc_ver())}",
        "processor": ", model ".join(each[1] for each in found if each) or platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "mkl": torch.backends.mkl.is_available(),
        "torch": torch.__version__,
        **{name: version(name) for name in ("numpy", "scipy")},
    }


def read(name, commands):
    """Write a sample into the current folder, and return what a dry run says of it."""
    plan = commands.run(f"submit {SAMPLES[name]()} --dry-run")
    return {key: plan[key] for key in ("fingerprint", "examples")}


def train(name, commands):
    """Make a run, and return its curves and scores, but for those that depend on the clock."""
    settings, ranks = RUNS[name]
    data = SAMPLES["table-csv"]() if name == "table" else ""
    summary = commands.run(f"submit {data} {COMMON} {settings} --name run", ranks)
    folder, curves = commands.home / "runs/run", {}
    for record in map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()):
        for key, value in record.items():
            if "/" in key and not key.startswith("perf/"):
                curves.setdefault(key, {})[str(record["step"])] = value
    fingerprint = json.loads((folder / "run.json").read_text())["fingerprint"]
    return {"fingerprint": fingerprint, "examples": summary["examples"], "curves": curves}


def main(file):
    start_server()
    stored = json.loads(file.read_text()) if file.exists() else {"runs": {}, "samples": {}}
    if not stored["runs"]:
        stored["setup"] = setup()
    if stored["setup"] != setup() and RUNS.keys() - stored["runs"].keys():
        sys.exit(f"The other runs were recorded on {stored['setup']}. Add runs only there.")
    for kind, names, record in (("runs", RUNS, train), ("samples", SAMPLES, read)):
        for name in (name for name in names if name not in stored[kind]):
            print(name, flush=True)
            with (
                tempfile.TemporaryDirectory() as folder,
                chdir(folder),
                closing(Commands(Path(folder, "home"), Path(folder))) as commands,
            ):
                stored[kind][name] = record(name, commands)
            file.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
