"""A small job for every built-in model, and tiny Hugging Face models for them."""

from pathlib import Path

from harness import raytrain

from raytrain.engine.generators import seeded

STEPS = 3
VQA = (
    "vqa data.sample_videos=12 data.frame_size=16 model.width=16 model.feedforward=16 "
    "model.video_width=16 model.penalty=0.001 train.batch_size=7"
)
ENCODERS = "model.video_encoder={hub}/dinov2 model.text_encoder={hub}/bert data.frame_size=16"
PAIRS = (
    "translation data.sample_pairs=60 data.max_length=40 train.batch_size=9 decode.beam=2 "
    "decode.max_ratio=0.1"
)
SMALL = "data.vocabulary_size=200 model.width=16 model.layers=1 model.heads=2"
USERS = "recommendation data.sample_users=20 train.patience=0 model.width=8"
HISTORIES = f"{USERS} model.hidden=8 train.batch_tokens=200"
CLIENTS = (
    "federated data.sample_examples=120 model.width=8 train.batch_size=4 federated.clients=4 "
    "federated.sampled=3 federated.local_steps=2"
)
BRIEF = "data.sample_examples=40 federated.sampled=1 federated.local_steps=1"
MODELS = {
    "vqa": VQA,
    "vqa-finetuned": f"{VQA} {ENCODERS} train.deterministic=true",
    "vqa-frozen": f"{VQA} {ENCODERS} model.freeze_video=true model.freeze_text=true",
    "transformer": f"{PAIRS} {SMALL} model.feedforward=16",
    "hybrid": f"{PAIRS} {SMALL} model.name=hybrid",
    "t5": f"{PAIRS} model.name={{hub}}/t5 model.prefix=none",
    **{name: f"{USERS} model.name={name}" for name in ("bpr", "lightgcn", "ease", "pop")},
    **{name: f"{USERS} model.name={name}" for name in ("als", "itemknn")},
    "neumf": f"{USERS} model.name=neumf model.mlp=16,8",
    "multivae": f"{USERS} model.name=multivae model.hidden=8 model.anneal=2 model.noise=1",
    **{name: f"{HISTORIES} model.name={name}" for name in ("gru4rec", "narm", "sasrec")},
    "stamp": f"{HISTORIES} model.name=stamp model.loss=bpr",
    "episode_mem": f"{CLIENTS} federated.algorithm=episode_mem",
    "episode": f"{CLIENTS} federated.algorithm=episode model.name=cnn",
    "fedadam": f"{CLIENTS} federated.algorithm=fedadam",
    "resnet18": f"{CLIENTS} {BRIEF} federated.algorithm=fedavg model.name=resnet18",
    "rnn": f"{CLIENTS} data.path=texts.csv model.embedding=8 model.head_width=8",
    "table": "mine.py",
}
STACKED = ("episode_mem", "fedadam")
"""These have no dropout, so that their clients run together."""


def line_of(name, hub=None):
    if name == "table":
        raytrain("new mine")
    if name == "rnn":
        rows = (f"{'a good film ' * (1 + n % 3)}no {n % 7},{'ab'[n % 2]}\n" for n in range(60))
        Path("texts.csv").write_text("text,label\n" + "".join(rows))
    common = f"train.steps={STEPS} train.log_every=1 train.eval_every=99 checkpoint.every=99"
    common += f" train.threads=1 model.dropout={0 if name in STACKED else 0.2}"
    return f"submit task={MODELS[name].format(hub=hub)} {common}"


def write_hub(folder):
    """Random models of real kinds, without dropout. DINOv2's positions are for another size."""
    import transformers as library

    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    words = ["[PAD]", "[SEP]", "[CLS]", "[UNK]", "[MASK]", "what", "is", "the", "a", "colour"]
    words += [start + letter for start in ("", "##") for letter in "bcdefghijklmnopqrstuvwxyz"]
    words += ["##a"]
    t5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "dropout_rate": 0.0}
    models = {
        "dinov2": library.Dinov2Model(library.Dinov2Config(**small, image_size=12, patch_size=4)),
        "bert": library.BertModel(
            library.BertConfig(**small, **quiet, intermediate_size=8, vocab_size=len(words))
        ),
        "t5": library.T5ForConditionalGeneration(
            library.T5Config(**t5, vocab_size=len(words), decoder_start_token_id=0)
        ),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    for name in ("bert", "t5"):
        library.BertTokenizer({w: n for n, w in enumerate(words)}).save_pretrained(folder / name)
    write_gpt2(folder / "gpt2")


def write_gpt2(folder):
    """A token is a byte, and there is none for padding."""
    import transformers as library
    from tokenizers.pre_tokenizers import ByteLevel

    words = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 256, "vocab_size": len(words)}
    config = library.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    with seeded(0):
        library.GPT2LMHeadModel(config).save_pretrained(folder)
    library.GPT2Tokenizer({w: n for n, w in enumerate(words)}, []).save_pretrained(folder)
