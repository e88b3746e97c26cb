"""Train and test Joey NMT 2.3 on Multi30k en→de: the reference for a small Transformer.

Joey NMT goes into an environment of its own. `--install-only` stops there, so that the training
can run without a network.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

import sacrebleu
import sentencepiece
import yaml

from peers.environments import UNPICKLE, python_of
from peers.scripts.joey_settings import SPLITS, lines, settings, unpack

VOCABULARY = {
    **{"model_type": "bpe", "vocab_size": 8000, "hard_vocab_limit": False},
    **{"character_coverage": 1.0, "normalization_rule_name": "identity"},
    **{"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "control_symbols": ["<back>"]},
    **{"num_threads": 1, "minloglevel": 2},
}


def lay_out(data: Path, work: Path) -> Path:
    """Unpack the text, and return a shared SentencePiece model trained on it."""
    pairs = zip(lines(data / "train.en.gz"), lines(data / "train.de.gz"), strict=True)
    with (vocabulary := work / "sentencepiece.model").open("wb") as file:
        sentences = (" ".join(text.split()) for pair in pairs for text in pair)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, **VOCABULARY
        )
    unpack(data, work, vocabulary)
    return vocabulary


def options(parser: argparse.ArgumentParser) -> None:
    for name, shown in (("data", "MULTI30K"), ("work", "WORK")):
        parser.add_argument(name, type=lambda text: Path(text).resolve(), metavar=shown)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--install-only", action="store_true")


def run(args: argparse.Namespace) -> None:
    args.work.mkdir(parents=True, exist_ok=True)
    python = python_of("joey")
    if args.install_only:
        return
    vocabulary = lay_out(args.data, args.work)
    config = args.work / "joey.yaml"
    config.write_text(yaml.safe_dump(settings(args.work, vocabulary, args.epochs)))
    started = time.monotonic()
    subprocess.run(
        [python, "-m", "joeynmt", "train", config], check=True, env=os.environ | UNPICKLE
    )
    [output] = (args.work / "model").glob("*.hyps.test")
    bleu = sacrebleu.BLEU()
    score = bleu.corpus_score(lines(output), [lines(args.work / f"{SPLITS['test']}.de")])
    seconds = round(time.monotonic() - started)
    print(json.dumps({"bleu": score.score, "signature": str(bleu.get_signature()), "s": seconds}))
