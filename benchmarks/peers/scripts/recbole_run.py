"""Train one RecBole model on MovieLens-100k with its default settings, and time the epochs.

    python recbole_run.py MODEL EPOCHS

It runs in RecBole's environment, and leaves its data in `data`.
"""

import json
import sys
import time
from pathlib import Path

from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model, get_trainer, init_seed
from recbole_split import export


def main(name: str, epochs: str) -> None:
    del sys.argv[1:]  # RecBole would read them as its settings
    settings = {"epochs": int(epochs), "use_gpu": False}
    config = Config(model=name, dataset="ml-100k", config_dict=settings)
    init_seed(config["seed"], config["reproducibility"])
    train, valid, _ = loaders = data_preparation(config, create_dataset(config))
    init_seed(config["seed"], config["reproducibility"])
    model = get_model(name)(config, train.dataset)
    trainer = get_trainer(config["MODEL_TYPE"], name)(config, model)
    times = [time.time()]
    _, best = trainer.fit(train, valid, callback_fn=lambda *_: times.append(time.time()))
    result = {"times": times, "val": best["ndcg@10"]}
    export(loaders, Path("data"))
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
