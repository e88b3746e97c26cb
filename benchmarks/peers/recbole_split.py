"""Export RecBole 1.2.1's own split of MovieLens-100k, and score RecBole on it.

    python benchmarks/peers/recbole_split.py WORK

RecBole goes into an environment of its own. `--install-only` stops there, so that the rest
can run without a network. WORK/ml-100k then holds the data set as RecBole ships it, and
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

from environments import python_of

METRICS = ["Recall", "MRR", "NDCG", "Hit", "Precision", "MAP"]


def export(loaders: Any, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for part, loader in zip(("train", "valid", "test"), loaders, strict=True):
        data = loader.dataset
        columns = [data.id2token(name, data.inter_feat[name]) for name in ("user_id", "item_id")]
        lines = ["user_id:token\titem_id:token", *map("\t".join, zip(*columns, strict=True))]
        (folder / f"ml-100k.{part}.inter").write_text("\n".join(lines) + "\n")


def set_up(name: str) -> tuple[Any, Any]:
    """Return RecBole's trainer and its three loaders. Runs in RecBole's environment."""
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.trainer import Trainer
    from recbole.utils import get_model, init_seed

    settings = {"metrics": METRICS, "use_gpu": False, "metric_decimal_place": 6, "epochs": 1}
    config = Config(model=name, dataset="ml-100k", config_dict=settings)
    init_seed(config["seed"], config["reproducibility"])
    loaders = data_preparation(config, create_dataset(config))
    return Trainer(config, get_model(name)(config, loaders[0].dataset)), loaders


def score(work: Path) -> None:
    import torch

    for name in ("EASE", "Pop"):
        trainer, loaders = set_up(name)
        train, _, test = loaders
        trainer.fit(train, saved=False, verbose=False)
        print(name, json.dumps(trainer.evaluate(test, load_best_model=False)))
    # RecBole's Pop counts an item once for each batch that has it, as a negative too.
    model = trainer.model
    counts = torch.bincount(train.dataset.inter_feat["item_id"], minlength=model.n_items)
    model.item_cnt, model.max_cnt = counts[:, None], counts.max()
    print("Pop, true counts", json.dumps(trainer.evaluate(test, load_best_model=False)))
    shutil.copytree(trainer.config["data_path"], work / "ml-100k", dirs_exist_ok=True)
    export(loaders, work / "split")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--install-only", action="store_true")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    work = args.work.resolve()
    if args.inside:
        del sys.argv[1:]  # RecBole would read them as its settings
        score(work)
        return
    work.mkdir(parents=True, exist_ok=True)
    python = python_of("recbole")
    if not args.install_only:
        command = [python, Path(__file__).resolve(), work, "--inside"]
        quiet = os.environ | {"PYTHONWARNINGS": "ignore"}
        subprocess.run(command, cwd=work, env=quiet, check=True)


if __name__ == "__main__":
    main()
