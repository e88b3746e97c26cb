"""Export RecBole 1.2.1's own split of MovieLens-100k, and score three fixed rankers with RecBole.

    python benchmarks/peers/recbole_split.py WORK

RecBole goes into an environment of its own under WORK. `--install-only` stops there, so that the
rest can run without a network. WORK/ml-100k then holds the data set as RecBole ships it, and
WORK/split its three parts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# RecBole's own pins no longer resolve, so its imports are listed here.
NEEDS = [
    *("torch==2.13.0", "numpy<2", "setuptools<80", "scipy<1.13", "pandas<2.3", "scikit-learn"),
    *("tqdm", "colorlog", "colorama", "pyyaml", "tensorboard", "texttable", "psutil"),
]
METRICS = ["Recall", "MRR", "NDCG", "Hit", "Precision", "MAP"]


def install(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not any(folder.glob("lib/*/site-packages/recbole")):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip: list[str | Path] = [python, "-m", "pip", "install", "-q", "--no-compile"]
        subprocess.run([*pip, *NEEDS], check=True)
        subprocess.run([*pip, "--no-deps", "recbole==1.2.1"], check=True)
    return python


def export(loaders: Any, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for part, loader in zip(("train", "valid", "test"), loaders, strict=True):
        data = loader.dataset
        columns = [data.id2token(name, data.inter_feat[name]) for name in ("user_id", "item_id")]
        lines = ["user_id:token\titem_id:token", *map("\t".join, zip(*columns, strict=True))]
        (folder / f"ml-100k.{part}.inter").write_text("\n".join(lines) + "\n")


def inside(work: Path) -> None:
    """Runs in RecBole's environment."""
    import torch
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.trainer import Trainer
    from recbole.utils import get_model, init_seed

    for name in ("Pop", "EASE"):
        settings = {"metrics": METRICS, "use_gpu": False, "metric_decimal_place": 6, "epochs": 1}
        config = Config(model=name, dataset="ml-100k", config_dict=settings)
        init_seed(config["seed"], config["reproducibility"])
        train, _, test = loaders = data_preparation(config, create_dataset(config))
        model = get_model(name)(config, train.dataset)
        trainer = Trainer(config, model)
        if name == "Pop":
            shutil.copytree(config["data_path"], work / "ml-100k", dirs_exist_ok=True)
            export(loaders, work / "split")
        trainer.fit(train, saved=False, verbose=False)
        print(name, json.dumps(trainer.evaluate(test, load_best_model=False)))
        if name == "Pop":
            counts = torch.bincount(train.dataset.inter_feat["item_id"], minlength=model.n_items)
            model.item_cnt, model.max_cnt = counts[:, None], counts.max()
            print("Pop, true counts", json.dumps(trainer.evaluate(test, load_best_model=False)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--install-only", action="store_true")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    work = args.work.resolve()
    if args.inside:
        del sys.argv[1:]  # RecBole would read them as its settings
        inside(work)
        return
    python = install(work / "recbole-env")
    if not args.install_only:
        command = [python, Path(__file__).resolve(), work, "--inside"]
        quiet = os.environ | {"PYTHONWARNINGS": "ignore"}
        subprocess.run(command, cwd=work, env=quiet, check=True)


if __name__ == "__main__":
    main()
