"""Train and test Joey NMT 2.3 on Multi30k en→de: the reference for a small Transformer.

    python benchmarks/peers/joey.py MULTI30K WORK

Joey NMT goes into an environment of its own under WORK. `--install-only` stops there, so that the
training can run without a network.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import sacrebleu
import sentencepiece
import yaml

# Joey NMT's own pins no longer resolve, so its imports are listed here.
NEEDS = [
    *("torch==2.13.0", "numpy<2", "setuptools<80", "sentencepiece==0.2.0", "sacrebleu"),
    *("subword-nmt", "pyyaml", "matplotlib", "tensorboard", "packaging", "tqdm"),
    *("importlib_metadata", "plotly"),
]
SPLITS = {"train": "train", "dev": "val", "test": "test_2016_flickr"}
VOCABULARY = {
    **{"model_type": "bpe", "vocab_size": 8000, "hard_vocab_limit": False},
    **{"character_coverage": 1.0, "normalization_rule_name": "identity"},
    **{"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "control_symbols": ["<back>"]},
    **{"num_threads": 1, "minloglevel": 2},
}
STEPS_PER_EPOCH = 227  # 29,000 pairs in batches of 128


def install(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not (folder / "bin" / "joeynmt").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip: list[str | Path] = [python, "-m", "pip", "install", "-q"]
        subprocess.run([*pip, *NEEDS], check=True)
        subprocess.run([*pip, "--no-deps", "joeynmt==2.3.0"], check=True)
    return python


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


def lay_out(data: Path, work: Path) -> Path:
    """Unpack the text, and return a shared SentencePiece model trained on it."""
    for name in SPLITS.values():
        for language in ("en", "de"):
            text = gzip.decompress((data / f"{name}.{language}.gz").read_bytes())
            (work / f"{name}.{language}").write_bytes(text)
    pairs = zip(lines(work / "train.en"), lines(work / "train.de"), strict=True)
    with (vocabulary := work / "sentencepiece.model").open("wb") as file:
        sentences = (" ".join(text.split()) for pair in pairs for text in pair)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, **VOCABULARY
        )
    model = sentencepiece.SentencePieceProcessor(model_file=str(vocabulary))
    pieces = [model.id_to_piece(index) for index in range(len(model))]
    (work / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    return vocabulary


def lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "work"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--install-only", action="store_true")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    python = install(args.work / "joey")
    if args.install_only:
        return
    vocabulary = lay_out(args.data, args.work)
    config = args.work / "joey.yaml"
    config.write_text(yaml.safe_dump(settings(args.work, vocabulary, args.epochs)))
    started = time.monotonic()
    # Joey NMT pickles more than weights into its checkpoints.
    environment = {**os.environ, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    subprocess.run([python, "-m", "joeynmt", "train", config], check=True, env=environment)
    [output] = (args.work / "model").glob("*.hyps.test")
    bleu = sacrebleu.BLEU()
    score = bleu.corpus_score(lines(output), [lines(args.work / f"{SPLITS['test']}.de")])
    seconds = round(time.monotonic() - started)
    print(json.dumps({"bleu": score.score, "signature": str(bleu.get_signature()), "s": seconds}))


if __name__ == "__main__":
    main()
