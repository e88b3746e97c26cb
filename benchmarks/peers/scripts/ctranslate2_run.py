"""Translate a file with an export of raytrain's, in CTranslate2 with a worker on each core.

    python ctranslate2_run.py EXPORT SOURCES CORES

The least of three times counts: from text to text, without loading.
"""

import json
import sys
import time
from pathlib import Path

import ctranslate2
import sentencepiece


def main(folder, path, cores):
    pieces = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/sentencepiece.model")
    options = json.loads(Path(folder, "raytrain.json").read_text())["translate_batch"]
    translator = ctranslate2.Translator(folder, inter_threads=int(cores), intra_threads=1)
    sources, seconds = Path(path).read_text(encoding="utf-8").splitlines(), []
    for _ in range(3):
        begun = time.perf_counter()
        encoded = pieces.encode(sources, out_type=str)
        results = translator.translate_batch(encoded, max_batch_size=32, **options)
        texts = [" ".join(pieces.decode(each.hypotheses[0]).split()) for each in results]
        seconds.append(time.perf_counter() - begun)
    Path("result.json").write_text(json.dumps({"seconds": min(seconds), "hypotheses": texts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
