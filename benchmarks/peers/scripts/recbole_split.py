"""Score RecBole's EASE and Pop on MovieLens-100k, and write its data and split here.

It runs in RecBole's environment.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import get_model, init_seed

METRICS = ["Recall", "MRR", "NDCG", "Hit", "Precision", "MAP"]


def export(loaders: Any, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for part, loader in zip(("train", "valid", "test"), loaders, strict=True):
        data = loader.dataset
        columns = [data.id2token(name, data.inter_feat[name]) for name in ("user_id", "item_id")]
        lines = ["user_id:token\titem_id:token", *map("\t".join, zip(*columns, strict=True))]
        (folder / f"ml-100k.{part}.inter").write_text("\n".join(lines) + "\n")


def set_up(name: str) -> tuple[Any, Any]:
    """Return RecBole's trainer and its three loaders."""
    settings = {"metrics": METRICS, "use_gpu": False, "metric_decimal_place": 6, "epochs": 1}
    config = Config(model=name, dataset="ml-100k", config_dict=settings)
    init_seed(config["seed"], config["reproducibility"])
    loaders = data_preparation(config, create_dataset(config))
    return Trainer(config, get_model(name)(config, loaders[0].dataset)), loaders


def score(work: Path) -> None:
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


if __name__ == "__main__":
    score(Path.cwd())
