"""Train Eole's Transformer on Multi30k for some steps, at the size of raytrain's default.

    python eole_run.py MULTI30K SENTENCEPIECE_MODEL STEPS WARM_UP

A batch is 128 sentences of like length. The speed is of target tokens without padding.
"""

import gzip
import json
import sys
import time
from pathlib import Path

import sentencepiece
from eole.config.run import TrainConfig
from eole.train_single import main as train
from eole.trainer import Trainer

MODEL = {
    **{"architecture": "transformer", "layers": 4, "heads": 4, "hidden_size": 128},
    **{"transformer_ff": 256, "add_qkvbias": True, "add_ffnbias": True},
    **{"share_embeddings": True, "share_decoder_embeddings": True},
    "embeddings": {"word_vec_size": 128, "position_encoding_type": "SinusoidalConcat"},
}
TRAINING = {
    **{"model_path": "model", "batch_size": 128, "batch_type": "sents", "bucket_size": 29000},
    **{"num_workers": 0, "normalization": "tokens", "compute_dtype": "fp32"},
    **{"self_attn_backend": "pytorch", "optim": "adamw", "adam_beta2": 0.98},
    **{"learning_rate": 0.001, "max_grad_norm": 1.0, "dropout": [0.1], "attention_dropout": [0.0]},
    **{"label_smoothing": 0.1, "param_init_method": "xavier_uniform"},
}


def lay_out(folder, pieces):
    for language in ("en", "de"):
        text = gzip.decompress((folder / f"train.{language}.gz").read_bytes()).decode()
        encoded = pieces.encode(text.replace("\t", " ").rstrip("\n").split("\n"), out_type=str)
        Path(f"train.{language}").write_text("".join(" ".join(each) + "\n" for each in encoded))
    names = map(pieces.id_to_piece, range(5, len(pieces)))
    Path("vocab").write_text("".join(f"{name}\t1\n" for name in names))


def main(folder, vocabulary, steps, warm_up):
    lay_out(Path(folder), pieces := sentencepiece.SentencePieceProcessor(model_file=vocabulary))
    marks, step = [], Trainer._train_step

    def timed(self, batches, normalization, total, *more, **named):
        step(self, batches, normalization, total, *more, **named)
        marks.append((time.perf_counter(), total.n_tokens, float(total.loss)))

    Trainer._train_step = timed
    config = TrainConfig(
        data={"multi30k": {"path_src": "train.en", "path_tgt": "train.de"}},
        **{"src_vocab": "vocab", "share_vocab": True, "src_vocab_size": len(pieces)},
        **{"vocab_size_multiple": 1, "seed": 1, "report_every": 10**6},
        model=MODEL,
        training=TRAINING | {"train_steps": int(steps)},
    )
    train(config, -1)
    first, before, last = marks[int(warm_up) - 1], marks[max(0, len(marks) - 11)], marks[-1]
    speed = (last[1] - first[1]) / (last[0] - first[0])
    loss = (last[2] - before[2]) / (last[1] - before[1])
    Path("result.json").write_text(json.dumps({"speed": speed, "loss": loss}))


if __name__ == "__main__":
    main(*sys.argv[1:])
