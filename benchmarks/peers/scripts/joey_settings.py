"""Multi30k as Joey NMT reads it, and its settings for a model of raytrain's default size."""

import gzip
from pathlib import Path
from typing import Any

import sentencepiece

SPLITS = {"train": "train", "dev": "val", "test": "test_2016_flickr"}
STEPS_PER_EPOCH = 227  # 29,000 pairs in batches of 128


def lines(path: Path) -> list[str]:
    stored = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return stored.decode().removesuffix("\n").split("\n")


def unpack(data: Path, work: Path, vocabulary: Path) -> list[str]:
    """Write the text and the list of pieces, and return those pieces."""
    for name in (f"{name}.{language}" for name in SPLITS.values() for language in ("en", "de")):
        (work / name).write_bytes(gzip.decompress((data / f"{name}.gz").read_bytes()))
    model = sentencepiece.SentencePieceProcessor(model_file=str(vocabulary))
    pieces = [model.id_to_piece(index) for index in range(len(model))]
    (work / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    return pieces


def settings(work: Path, vocabulary: Path, epochs: int) -> dict[str, Any]:
    side = {
        "level": "bpe",
        "lowercase": False,
        "max_length": 128,
        "voc_file": str(work / "vocab.txt"),
        "tokenizer_type": "sentencepiece",
        "tokenizer_cfg": {"model_file": str(vocabulary)},
    }
    stack = {
        "type": "transformer",
        "num_layers": 4,
        "num_heads": 4,
        "embeddings": {"embedding_dim": 128, "scale": True, "dropout": 0.0},
        "hidden_size": 128,
        "ff_size": 256,
        "dropout": 0.1,
        "layer_norm": "pre",
        "activation": "relu",
    }
    return {
        "name": "multi30k",
        "joeynmt_version": "2.3.0",
        "model_dir": str(work / "model"),
        "use_cuda": False,
        "data": {
            **{split: str(work / name) for split, name in SPLITS.items()},
            "dataset_type": "plain",
            "src": {"lang": "en", **side},
            "trg": {"lang": "de", **side},
        },
        "testing": {
            "beam_size": 5,
            "beam_alpha": 1.0,
            "batch_size": 64,
            "max_output_length": 80,
            "eval_metrics": ["bleu"],
            "sacrebleu_cfg": {"tokenize": "13a"},
        },
        "training": {
            "optimizer": "adamw",
            "adam_betas": [0.9, 0.98],
            "learning_rate": 0.003,
            "learning_rate_min": 1e-8,
            "learning_rate_warmup": 400,
            "scheduling": "warmupinversesquareroot",
            "normalization": "tokens",
            "label_smoothing": 0.1,
            "batch_size": 128,
            "batch_type": "sentence",
            "epochs": epochs,
            "validation_freq": STEPS_PER_EPOCH,
            "logging_freq": STEPS_PER_EPOCH,
            "early_stopping_metric": "bleu",
            "keep_best_ckpts": 1,
            "overwrite": True,
        },
        "model": {
            "initializer": "xavier_uniform",
            "embed_initializer": "xavier_uniform",
            "bias_initializer": "zeros",
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": stack,
            "decoder": stack,
        },
    }
