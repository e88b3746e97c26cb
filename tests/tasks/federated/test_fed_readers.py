"""Each form of data, from real files to the prepared splits and on to a prediction."""

import gzip
import json
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fed_kit import QUICK, Training, answers, configure, prepare, read, refused, write
from harness import shared
from PIL import Image

from raytrain.errors import UsageError
from raytrain.tasks.federated.data import words
from raytrain.tasks.federated.data.readers import idx as idx_reader
from raytrain.tasks.federated.data.readers.glove import read_vectors

PIXELS = np.random.RandomState(0).randint(256, size=(20, 3072), dtype=np.uint8)
TWEET = '"{}","17","Mon Apr 06 22:19:45 PDT 2009","NO_QUERY","{}","{}"\n'


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 2048 + array.ndim, *array.shape) + array.tobytes()


def write_idx(prefix, pack=bytes):
    write(f"{prefix}-images-idx3-ubyte", pack(idx(PIXELS[:, :24].reshape(20, 4, 6))))
    write(f"{prefix}-labels-idx1-ubyte", pack(idx(np.arange(20, dtype=np.uint8) % 3)))


def test_idx_files():
    write_idx("set/train")
    write_idx("set/t10k", gzip.compress)
    task, prepared = prepare("data.path=set")
    assert prepared.examples == {"train": 18, "val": 2, "test": 20}
    inputs, labels = task.open(prepared.folder, "test").batch(np.array([4]), None)
    assert (inputs.shape, labels.item()) == ((1, 4, 6, 1), 1)
    assert inputs.flatten().tolist() == PIXELS[4, :24].tolist()


def test_damaged_idx_files():
    write_idx("set/train")
    images = Path("set/train-images-idx3-ubyte")
    write("set/train-labels-idx1-ubyte", idx(np.zeros(3, np.uint8)))
    refused("set", "has 20 images.*has 3 labels")
    write(images, images.read_bytes()[:-1])
    refused("set", "promises 20 × 4 × 6 bytes, and 479 follow")
    write(images, "<html>")
    refused("set", "not an idx file")
    Path("set/train-labels-idx1-ubyte").unlink()
    refused("set", "no train-labels-idx1-ubyte beside it")


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_cifar(classes, protocol):
    labels, names = [n * 7 % classes for n in range(20)], [f"kind{n}" for n in range(classes)]
    batches = ("data_batch_1", "test_batch") if classes == 10 else ("train", "test")
    fine = "fine_" * (classes == 100)
    for name in batches:
        if protocol:
            batch = {b"data": PIXELS, f"{fine}labels".encode(): labels}
            write(f"set/inner/{name}", pickle.dumps(batch, protocol))
        else:
            columns = [*([np.zeros(20)] if fine else []), labels, PIXELS]
            write(f"set/inner/{name}.bin", np.column_stack(columns).astype(np.uint8).tobytes())
    if protocol:
        meta = pickle.dumps({f"{fine}label_names": names}, protocol)
        write("set/inner/meta" if fine else "set/inner/batches.meta", meta)
    else:
        write(f"set/inner/{'fine_label_names' if fine else 'batches.meta'}.txt", "\n".join(names))
    source = read("set")
    assert source.classes == names
    for part in source.parts.values():
        assert part.labels == [names[label] for label in labels]
        assert part.inputs[3, 1, 2].tolist() == PIXELS[3, 34::1024].tolist()


def test_a_pickle_runs_no_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    write("set/data_batch_1", pickle.dumps({"data": Trap()}))
    refused("set", "mkdir.*is not run")
    assert not Path("sprung").exists()


def write_classes(root):
    for number in range(20):
        name, colour = (("red", (200, 0, 0)), ("blü", (0, 0, 200)))[number % 2]
        Path(root, name).mkdir(parents=True, exist_ok=True)
        size = (8, 6) if number else (30, 30)
        Image.new("RGB", size, colour).save(f"{root}/{name}/{number}.{('png', 'JPG')[number % 2]}")


def test_class_folders():
    write_classes("set")
    write("set/red/._0.png", "a Mac's notes")
    write("set/red/Thumbs.db", "Windows's")
    Image.new("RGBA", (8, 6), (0, 0, 0, 0)).save("set/red/clear.png")
    Image.fromarray(np.full((6, 8), 0x8000, np.uint16)).save("set/red/deep.png")
    part = read("set").parts["train"]
    assert (part.inputs.shape, set(part.labels)) == ((22, 6, 8, 3), {"red", "blü"})
    corners = dict(zip(part.origins, part.inputs[:, 0, 0].tolist(), strict=True))
    assert [corners[f"red/{name}.png"] for name in (0, "clear", "deep")] == [
        [200, 0, 0],
        [255] * 3,
        [128] * 3,
    ]
    Image.new("RGB", (8, 6)).save(os.fsdecode(b"set/red/caf\xe9.png"))
    task, prepared = prepare("data.path=set data.test=0.8 federated.clients=1")
    assert "red/caf\ufffd.png" in task.open(prepared.folder, "test").names["origin"]
    write("set/red/broken.png", "not a picture")
    refused("set", r"broken.png is not an image\n.*data.on_bad=skip")
    assert prepare("data.path=set data.on_bad=skip")[1].skipped == 1


def test_grey_floats_keep_their_levels():
    Path("set/grey").mkdir(parents=True)
    Image.fromarray(np.array([[-5, 100.5, 300]], np.float32)).save("set/grey/1.tif")
    assert read("set").parts["train"].inputs.ravel().tolist() == [-5, 100.5, 300]
    assert read("set", "data.image_bits=8").parts["train"].inputs.ravel().tolist() == [0, 100, 255]


def test_the_three_forms_of_snli_agree():
    rows = [
        ("neutral", '"Hi," he says.', "A man talks."),
        ("-", "a", "b"),
        ("entailment", "c", "d"),
    ]
    fields = ("gold_label", "sentence1", "sentence2")
    records = (json.dumps(dict(zip(fields, row, strict=True))) for row in rows)
    write("a/snli_1.0_train.jsonl", "\n".join(records))
    lines = ("\t".join([row[0], *"pppp", *row[1:], *"xxxxxxx"]) for row in [fields, *rows])
    write("b/snli_1.0_train.txt", "\r\n".join(lines))
    for name, column in zip(("labels", "s1", "s2"), zip(*rows, strict=True), strict=True):
        write(f"c/{name}.train", "\n".join(column))
    for source in map(read, "abc"):
        assert source.classes == ["entailment", "neutral", "contradiction"]
        assert source.parts["train"].inputs == [rows[0][1:], rows[2][1:]]
        assert (source.parts["train"].labels, source.unlabelled) == (["neutral", "entailment"], 1)
    write("c/s2.train", "one line")
    refused("c", "equally many lines")


@pytest.mark.parametrize("header", ["", "target,id,date,flag,user,text\n"])
def test_sentiment140(header):
    rows = [(0, "ann", 'caf\xe9 \x85\x81 ""no"", never'), (2, "bob", "hm"), (4, "ann", "yes")]
    text = header + "".join(TWEET.format(*row) for row in rows)
    source = read(write("tweets.csv", text.encode("latin-1")))
    part = source.parts["train"]
    assert part.inputs == [('caf\xe9 \x85\x81 "no", never',), ("yes",)]
    assert (part.labels, part.users) == (["negative", "positive"], ["ann", "ann"])
    assert (source.unlabelled, source.problems) == (1, [])
    refused(write("first.csv", TWEET.format("", "ann", "hi") + text), "line 1: expected polarity")
    refused(write("bad.csv", text + '"4","18"\n'), f"line {4 + bool(header)}: expected polarity")


@pytest.mark.parametrize("labels", [(0, 1), ("0", "4")])
def test_leaf_users_are_the_clients(labels):
    tweets = [["1", "date", "NO_QUERY", "u", text] for text in ("so bad", "so good")]
    users = {f"u{number}": {"x": tweets, "y": labels} for number in range(3)}
    for split in ("train", "test"):
        write(f"set/{split}.json", json.dumps({"users": list(users), "user_data": users}))
    assert read("set").parts["test"].labels == ["negative", "positive"] * 3
    settings = prepare("data.path=set data.val=none")[0].config.federated
    assert (settings.partition, settings.clients) == ("user", 3)


def test_leaf_shards_of_pixels():
    for name in ("train/a", "train/b", "test/a"):
        users = {name: {"x": [[1.0] * 784, [0.2] * 784], "y": [3, 5]}}
        write(f"set/{name}.json", json.dumps({"users": [name], "user_data": users}))
    part = read("set").parts["train"]
    assert (part.inputs.shape, part.inputs[:, 0, 0, 0].tolist()) == ((4, 28, 28, 1), [255, 51] * 2)
    write("set/test/a.json", '{"user_data": {"ann": {"x": [[1]], "y": []}}}')
    refused("set", "user 'ann': x and y must be lists of one length")


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("mnist", {"test": 10_000}),
        ("snli", {"val": 9842, "test": 9824}),
        ("sentiment140", {"train": 20_000, "test": 359}),
        ("cifar10-jpeg", {"train": 3000, "test": 1000}),
    ],
)
def test_real_data_is_read_whole(name, counts):
    source = read(shared(name))
    assert {split: len(part) for split, part in source.parts.items()} == counts
    assert not source.problems


CLEAN = "label,size,mass,user\ncat,1.5,1200,ann\ndog,-2.25,30,bob\ncat,3,0.5,Ann\n"
SAVED = {
    "excel.csv": "\ufeffPets\r\n\r\nLabel;Size;Mass;User\r\ncat;1,5;1.200;ann\r\n"
    "dog;-2,25;30;bob\r\n;;;\r\ncat;3;0,5;Ann\r\n",
    "index.csv": ',user,mass,size,label\n0,ann,"1,200",1.5,cat\n1,bob,30,−2.25,dog\n'
    "2,Ann,.5,\uff13,Cat. \n",
    "wide.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", ["clean.csv", *SAVED, "t.parquet", "t.jsonl"])
def test_a_table_is_the_same_however_it_was_saved(name):
    frame = pd.read_csv(write("clean.csv", CLEAN))
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    source = read(write(name, SAVED[name]) if name in SAVED else name)
    part = source.parts["train"]
    assert source.columns == ["mass", "size"]
    assert part.inputs.tolist() == [[1200, 1.5], [30, -2.25], [0.5, 3]]
    assert (part.labels, part.users) == (["cat", "dog", "cat"], ["ann", "bob", "Ann"])
    assert ["'Cat.' as 'cat'" in each for each in source.warnings] == [True] * (name == "index.csv")


def test_the_index_that_pandas_stores_in_parquet_is_no_input():
    pd.read_csv(write("clean.csv", CLEAN)).iloc[[2, 0, 1]].to_parquet("t.parquet", index=True)
    assert read("t.parquet").columns == ["mass", "size"]


def test_text_stays_text():
    texts = ["NA", "007", "null", "=1+1", "<s>", "#1 fan", "1e5"]
    source = read(write("t.csv", "text,label\n" + "".join(f"{t},{t}\n" for t in texts)))
    assert source.parts["train"].inputs == [(text,) for text in texts]
    assert source.parts["train"].labels == texts


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("a,kind\n1,x\n", "data.label=kind"),
        ("a,label\n1,x\n2,y\nmany,x\n", "line 4: a is 'many', not a number"),
        ("a,label\n1,x\n2,y\ninf,y\n", "line 4: a is 'inf'"),
        ("a,label\n1,x\n1e40,y\n", "line 3: a is '1e40'"),
        ("a,label\n1,x\n2,\n", "line 3: label is empty"),
        ('a,label\n"1,200",x\n2,y\n', "could be 1200 or 1.2"),
        (
            "a,b,label\n" + "".join(f"1,this is my review {n},{n % 2}\n" for n in range(20)),
            "Choose with data.inputs.*\n  Text or images: b\n  Others: a",
        ),
        ("a,label\n" + "1,x\n" * 20, "two classes or more"),
        ("a,label\n1,x\n", "Too few examples"),
        ("a,label\n" + "".join(f"1,{n // 3}\n" for n in range(33_000)), "over the limit of 10,000"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_table_is_refused_with_its_cause(table, words):
    refused(write("t.csv", table), words)


def test_what_is_not_data_is_refused(monkeypatch):
    refused("nowhere", "no file or folder")
    refused(write("cifar.tar.gz", "x"), "Unpack it")
    refused(write("set/readme.md", "x").parent, "Found no data")
    write_idx("large/train", lambda data: gzip.compress(data + bytes(1 << 21)))
    monkeypatch.setattr(idx_reader, "MAX_BYTES", 1 << 20)
    refused("large", "limit of 1 MB")


def test_many_users_are_held_out_whole():
    rows = (f"{n},{n % 2},{n // 3}\n" for n in range(180))
    write("t.csv", "x,label,user\n" + "".join(rows))
    task, prepared = prepare("data.path=t.csv")
    splits = (task.open(prepared.folder, name) for name in ("train", "val", "test"))
    users = [
        set((each.batch(np.arange(len(each)), None).inputs // 3).flatten().tolist())
        for each in splits
    ]
    assert [len(each) for each in users] == [48, 6, 6]
    assert len(set.union(*users)) == 60


@pytest.mark.parametrize(
    ("line", "text", "expected"),
    [
        ("", "Isn’t Bob's cafe\u0301 好吗, eh?", "is n't bob 's café 好 吗 , eh ?"),
        ("", "Kindle packs på 5\u2103", "kindle packs på 5 \u2103"),
        ("data.lowercase=false data.max_words=3", "DON'T Kick it", "DO N'T Kick"),
        ("data.tokens=whitespace", "It's fine.", "it's fine."),
    ],
)
def test_words(line, text, expected):
    assert words.split(text, configure(line).config.data) == expected.split()


def test_glove():
    file = write("v.txt", "\ufeff3 2\r\nthe 1 2\r\n. . . 3 4\r\n. 5 6\r\nthe 7 8\r\nrare 0 0\r\n")
    vectors = read_vectors(file, {"the", "."}, lambda *_: None)
    assert {word: each.tolist() for word, each in vectors.items()} == {"the": [1, 2], ".": [5, 6]}
    with pytest.raises(UsageError, match="line 2: expected a word and 2 numbers"):
        read_vectors(write("v.txt", "a 1 2\nthe 1\n"), {"the"}, lambda *_: None)


def labels(training, path):
    return [each.get("label") or each["error"] for each in answers(training, path)]


def test_frozen_vectors_stay_and_classify_new_text():
    write("v.txt", "good 2 0\nbad -2 0\nfilm 0 1\n<s> 0 -1\n")
    rows = (f"{word} film no{n},{word.title()}\n" for n in range(10) for word in ("good", "bad"))
    write("t.csv", "text,label\n" + "".join(rows))
    training = Training(f"{QUICK} data.path=t.csv data.vectors=v.txt model.head_width=8").run(15)
    vectors = training.model.words(training.data.batch(np.array([0]), None).inputs[0, 0]).tolist()
    assert vectors in [[[0, -1], [sign, 0], [0, 1], [0, 0]] for sign in (2, -2)]

    lines = write("new.txt", "a good film\n\nbad film, that\nzzz\n")
    assert labels(training, lines)[:3] == ["Good", "the line is empty", "Bad"]
    assert "none of its words" in answers(training, lines)[3]["warning"]
    assert answers(training, lines)[0]["margin"] > 0
    assert labels(training, write("input", "id;Text\n1;bad film\n2;good film\n")) == ["Bad", "Good"]
    pd.DataFrame({"text": ["bad film"]}).to_parquet("piped")
    assert labels(training, "piped") == ["Bad"]
    assert labels(training, write("tweets.csv", TWEET.format(2, "ann", "good film"))) == ["Good"]


def test_new_pairs_need_two_texts():
    rows = (f"text {n},other text,{n % 2}\n" for n in range(20))
    write("t.csv", "premise,hypothesis,y\n" + "".join(rows))
    training = Training(f"{QUICK} data.path=t.csv")
    found = answers(training, write("new.txt", "text\tother\ntext\n"))
    assert found[0]["label"] in "01"
    assert found[1] == {"input": "line 2", "error": "expected two texts with a tab between them"}


def test_new_numbers_are_found_by_their_names():
    rows = (f"{n % 7},{1000 + n},{'high' if n > 19 else 'low'}\n" for n in range(40))
    write("t.csv", "noise,level,label\n" + "".join(rows))
    line = "data.path=t.csv model.name=logreg federated.loss=cross_entropy"
    training = Training(f"{QUICK} {line}").run(10)
    new = write("new.csv", "Level;Other;Noise\n1038,5;x;3\n1001;y;3\nlots;z;1\n")
    assert labels(training, new) == ["high", "low", "level is 'lots', not a number"]
    assert 0.9 < answers(training, new)[0]["probability"] <= 1
    with pytest.raises(UsageError, match="no 'noise' column"):
        answers(training, write("few.csv", "level\n1\n"))


def test_new_images():
    write_classes("set")
    training = Training(f"{QUICK} data.path=set").run(5)
    write("set/red/broken.png", "not a picture")
    found = {each["input"]: each for each in answers(training, "set")}
    assert "not an image" in found.pop("red/broken.png")["error"]
    assert [each["label"] for each in found.values()] == ["blü"] * 10 + ["red"] * 10
    assert labels(training, "set/red/0.png") == ["red"]
    write_idx("grey/train")
    with pytest.raises(UsageError, match="4 × 6 × 1 values, and the model takes 6 × 8 × 3"):
        answers(training, "grey/train-images-idx3-ubyte")
    grey = Training(f"{QUICK} data.path=grey")
    assert len(labels(grey, "grey/train-images-idx3-ubyte")) == 20
    assert labels(grey, "set/red/0.png")[0] in "012"
