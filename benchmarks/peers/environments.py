"""Where a peer runs: its script, and its own environment, which is installed once and kept."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

CACHE = Path(os.environ.get("BENCH_CACHE") or Path.home() / ".cache/raytrain-bench").resolve()
# RecBole's and Joey NMT's own pins no longer resolve, so their imports are listed here.
OLD = "numpy<2 setuptools<80 pyyaml tensorboard tqdm"
RECBOLE = "scipy<1.13 pandas<2.3 scikit-learn colorlog colorama texttable psutil"
JOEY = "sentencepiece==0.2.0 sacrebleu subword-nmt matplotlib packaging importlib_metadata plotly"
EOLE = (
    "ctranslate2==4.8.5 sentencepiece sacrebleu safetensors pydantic pyonmttok pyyaml regex "
    "tokenizers huggingface_hub pillow protobuf tensorboard rich six"
)
PEERS = {
    "recbole": ("recbole==1.2.1", f"{OLD} {RECBOLE}"),
    "joey": ("joeynmt==2.3.0", f"{OLD} {JOEY} safetensors"),
    "flower": (None, "flwr[simulation]==1.42.*"),
    "implicit": (None, "implicit==0.7.3"),
    "rectools": (None, "rectools[torch]==0.19.0"),
    "eole": ("eole==0.6.4", EOLE),
    "pfl": (None, "pfl==0.6.0"),
    "lightning": (None, "lightning==2.6.6"),
}
"""The package that goes in without its dependencies, and those that go in with theirs."""
UNPICKLE = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
"""RecBole and Joey NMT need this to read their own checkpoints."""


def script(name: str) -> Path:
    return Path(__file__).resolve().parent / "scripts" / f"{name}.py"


def movielens() -> Path:
    """Return the folder of MovieLens-100k, which comes with RecBole."""
    site = next(python_of("recbole").parents[1].glob("lib/python*/site-packages"))
    return site / "recbole/dataset_example/ml-100k"


def python_of(peer: str) -> Path:
    """Return the peer's interpreter, which has the version of torch that raytrain has."""
    alone, others = PEERS[peer]
    needs = [f"torch=={version('torch').partition('+')[0]}", *others.split()]
    folder, wanted = CACHE / peer, repr([alone, needs])
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {peer} into {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip: list[str | Path] = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, *needs], check=True)
        if alone:
            subprocess.run([*pip, "--no-deps", alone], check=True)
        stamp.write_text(wanted)
    return python
