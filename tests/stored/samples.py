"""Small generated data sets, one for each reader and format.

`SAMPLES` maps a name to a function that writes the files into the current folder, and returns the
settings that read them. `recording.json` has their fingerprints, so add samples and change none.
Nothing here is random, and no library's encoder decides a byte that a fingerprint covers.
"""

import csv
import gzip
import io
import json
import pickle
import shutil
import struct
from functools import partial
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

HERE = Path(__file__).parent
WORDS = ("red", "café", "dog", "runs", "über", "small", "bird", "sings", "old", "tree", "falls")
SAMPLES = {}


def sample(name, *variants):
    """Register a function once, or once for each variant, which it is given."""

    def register(function):
        named = {f"{name}-{each}": partial(function, each) for each in variants}
        SAMPLES.update(named or {name: function})
        return function

    return register


def write(name, contents):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    data = contents.encode() if isinstance(contents, str) else contents
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return name


def lines(rows, end="\n"):
    return "".join(f"{row}{end}" for row in rows)


def delimited(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def with_header(records):
    return [list(records[0]), *(list(each.values()) for each in records)]


def excel(records):
    """As a German Excel saves a table: semicolons, decimal commas, CRLF and Windows-1252."""
    rows = [
        [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row]
        for row in with_header(records)
    ]
    return delimited(rows, ";", lineterminator="\r\n").encode("cp1252")


def as_parquet(records):
    parquet.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


TABLES = {
    "csv": ("csv", lambda records: delimited(with_header(records))),
    "tsv": ("tsv", lambda records: delimited(with_header(records), "\t")),
    "json": ("json", json.dumps),
    "jsonl": ("jsonl", lambda records: lines(map(json.dumps, records))),
    "parquet": ("parquet", as_parquet),
    "gzip": ("csv.gz", lambda records: delimited(with_header(records))),
    "utf16": ("tsv", lambda records: delimited(with_header(records), "\t").encode("utf-16")),
    "excel": ("csv", excel),
}
FORMS = (*TABLES, "folder")


def table(form, records, stem="table"):
    """Write records as one table, or as a folder with a table for each split. Returns its path."""
    if form == "folder":
        for split, part in {"train": records[8:], "val": records[:4], "test": records[4:8]}.items():
            table("csv", part, f"set/{split}")
        return "set"
    suffix, encode = TABLES[form]
    return write(f"{stem}.{suffix}", encode(records))


def sentence(number):
    """Each number below 121 has its own. Some have a comma or quotes, which a table must quote."""
    picks = (number, number // 11, 3 * number + 1, 5 * number + 2)[: 3 + number % 2]
    first, *rest = (WORDS[each % 11] for each in picks)
    return " ".join([{0: f"{first},", 3: f'"{first}"'}.get(number % 7, first), *rest])


def pixels(*shape):
    positions = np.arange(np.prod(shape), dtype=np.int64)
    return (positions * positions // 7 % 251).astype(np.uint8).reshape(shape)


# TableTask


def flats():
    return [
        {
            "area": 30.25 + 1.5 * n,
            "rooms": 1 + n % 4,
            "district": ("harbour", "old town", "café, north")[n % 3],
            "rent": 400.5 + 17 * n,
        }
        for n in range(40)
    ]


@sample("table", *FORMS)
def table_task(form):
    shutil.copy(HERE / "rent.py", ".")
    return f"task=rent.py data.path={table(form, flats())}"


@sample("table-kinds", "csv", "jsonl", "parquet")
def table_kinds(form):
    """Booleans, lists, files and absent cells."""
    shutil.copy(HERE / "rent.py", ".")
    records = [
        {
            **flat,
            "lift": n % 2 == 0,
            "floors": f"{n}|{n + 1}" if form == "csv" else [n, n + 1],
            "plan": write(f"plans/{n}.bin", bytes([n, 255])) if n % 5 else None,
        }
        for n, flat in enumerate(flats())
    ]
    return f"task=rent.py data.path={table(form, records)}"


# Translation

EN_DE = "task=translation data.source=en data.target=de data.vocabulary_size=60"
SIZES = {"train": range(40), "val": range(40, 44), "test": range(44, 50)}


def pairs(numbers=range(50)):
    return [{"en": sentence(n), "de": sentence(n)[::-1].upper()} for n in numbers]


@sample("translation", *(form for form in FORMS if form != "excel"))
def translation_table(form):
    return f"{EN_DE} data.path={table(form, pairs())}"


@sample("translation-aligned", "plain", "gzip", "sgm")
def aligned(form):
    for split, numbers in SIZES.items():
        for language in ("en", "de"):
            name, rows = f"set/{split}.{language}", [each[language] for each in pairs(numbers)]
            if form == "sgm" and split != "train":
                segments = (f'<seg id="{n}">{escape(row)}</seg>' for n, row in enumerate(rows, 1))
                name, rows = f"{name}.sgm", ["<doc>", *segments, "</doc>"]
            write(name + ".gz" * (form == "gzip"), lines(rows))
    return f"{EN_DE} data.path=set"


@sample("translation-headerless", "tabs", "bars")
def headerless(form):
    between = {"tabs": "\t", "bars": " ||| "}[form]
    rows = (between.join(each.values()) for each in pairs())
    return f"{EN_DE} data.path={write('pairs.txt', lines(rows))}"


@sample("translation-nested", "jsonl", "parquet")
def nested(form):
    return f"{EN_DE} data.path={table(form, [{'translation': each} for each in pairs()])}"


@sample("translation-tmx")
def tmx():
    side = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    units = (f"<tu>{''.join(side(k, escape(v)) for k, v in each.items())}</tu>" for each in pairs())
    text = f'<?xml version="1.0"?>\n<tmx version="1.4"><header/><body>\n{lines(units)}</body></tmx>'
    return f"{EN_DE} data.path={write('memory.tmx', text)}"


# Recommendation


def ratings():
    return [
        {
            "user": f"{user:03}",
            "item": 1 + (7 * user + 11 * turn) % 40,
            "rating": 0.5 + (user + turn) % 9 / 2,
            "time": 1_700_000_000 + 86_400 * ((5 * turn + user) % 12),
        }
        for turn in range(12)
        for user in range(1, 13)
    ]


def rating_rows(between):
    return [between.join(map(str, each.values())) for each in ratings()]


@sample("recommendation", *FORMS)
def recommendation_table(form):
    return f"task=recommendation data.path={table(form, ratings())}"


@sample("recommendation-movielens", "ratings.dat", "u.data")
def movielens(name):
    write(f"set/{name}", lines(rating_rows("::" if name == "ratings.dat" else "\t")))
    return "task=recommendation data.path=set"


@sample("recommendation-movielens-fold")
def fold():
    write("u1.base", lines(rating_rows("\t")[:120]))
    write("u1.test", lines(rating_rows("\t")[120:]))
    return "task=recommendation data.path=u1.base"


@sample("recommendation-divided", "spaces", "bars")
def divided(form):
    rows = rating_rows({"spaces": " ", "bars": "|"}[form])
    return f"task=recommendation data.path={write('ratings.txt', lines(rows))}"


@sample("recommendation-recbole")
def recbole():
    header = "user_id:token\titem_id:token\trating:float\ttimestamp:float"
    write("set/films.inter", lines([header, *rating_rows("\t")]))
    write(
        "set/films.item", lines(["item_id:token\tyear:token", *(f"{n}\t1999" for n in range(35))])
    )
    return "task=recommendation data.path=set data.listed_only=true"


@sample("recommendation-dates", "iso", "day-first")
def dates(form):
    written = {"iso": "2024-01-{:02} 10:30:00", "day-first": "{:02}/01/2024"}[form]
    records = [
        {**each, "time": written.format(10 + each["time"] // 86_400 % 12)} for each in ratings()
    ]
    return f"task=recommendation data.split=temporal data.path={table('csv', records)}"


@sample("recommendation-histories", "tsv", "jsonl")
def histories(form):
    for split, numbers in SIZES.items():
        records = []
        for n in numbers:
            history = [(n + turn) % 20 for turn in range(3)]
            history = " ".join(map(str, history)) if form == "tsv" else history
            records.append({"session_id": n, "item_id_list": history, "item_id": (n + 3) % 20})
        table(form, records, f"set/{split}")
    return "task=recommendation model.name=gru4rec data.path=set"


# Federated classification

FEDERATED = "task=federated federated.clients=2"


@sample("federated-numbers", *FORMS)
def numbers(form):
    records = [
        {"size": n / 4 - 2, "mass": 7 * n % 13, "label": ("cat", "dog", "élan")[n % 3]}
        for n in range(40)
    ]
    return f"{FEDERATED} data.path={table(form, records)}"


@sample("federated-texts", "csv", "jsonl", "parquet")
def texts(form):
    records = [{"text": sentence(n), "label": n % 2, "user": f"u{n % 5}"} for n in range(40)]
    return f"task=federated data.path={table(form, records)}"


@sample("federated-glove")
def glove():
    vectors = (f"{word} {n / 8} {-n / 4} 0.5" for n, word in enumerate(WORDS))
    return f"{texts('csv')} data.vectors={write('glove.txt', lines(vectors))}"


@sample("federated-idx")
def idx():
    for split, count, packed in (("train", 30, ""), ("t10k", 10, ".gz")):
        images = struct.pack(">4I", 2051, count, 4, 6) + pixels(count, 4, 6).tobytes()
        labels = struct.pack(">2I", 2049, count) + bytes(n % 3 for n in range(count))
        write(f"set/{split}-images-idx3-ubyte{packed}", images)
        write(f"set/{split}-labels-idx1-ubyte{packed}", labels)
    return f"{FEDERATED} data.path=set"


@sample("federated-cifar", "10-binary", "10-python", "100-binary", "100-python")
def cifar(form):
    classes, fine = int(form.split("-")[0]), "fine_" * form.startswith("100")
    labels, names = [7 * n % classes for n in range(20)], [f"kind{n}" for n in range(classes)]
    for name in ("train", "test") if fine else ("data_batch_1", "test_batch"):
        if form.endswith("python"):
            batch = {b"data": pixels(20, 3072), f"{fine}labels".encode(): labels}
            write(f"set/{name}", pickle.dumps(batch, 2))
        else:
            columns = [*([np.zeros(20)] if fine else []), labels, pixels(20, 3072)]
            write(f"set/{name}.bin", np.column_stack(columns).astype(np.uint8).tobytes())
    if form.endswith("python"):
        meta = pickle.dumps({f"{fine}label_names": names}, 2)
        write("set/meta" if fine else "set/batches.meta", meta)
    else:
        write(f"set/{'fine_label_names' if fine else 'batches.meta'}.txt", lines(names))
    return f"{FEDERATED} data.path=set"


@sample("federated-images", "classes", "splits")
def images(form):
    for n, image in enumerate(pixels(30, 6, 8, 3)):
        split = ("test" if n < 6 else "train") * (form == "splits")
        (folder := Path("set", split, ("red", "blue")[n % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{n:02}.png")
    return f"{FEDERATED} data.path=set"


@sample("federated-snli", "jsonl", "txt", "lines")
def snli(form):
    fields = ("gold_label", "sentence1", "sentence2")
    labels = ("entailment", "neutral", "contradiction", "-")
    for split, numbers in zip(("train", "dev", "test"), SIZES.values(), strict=True):
        rows = [(labels[n % 4], sentence(n), sentence(n + 50)) for n in numbers]
        if form == "jsonl":
            records = [dict(zip(fields, row, strict=True)) for row in rows]
            table("jsonl", records, f"set/snli_1.0_{split}")
        elif form == "txt":
            cells = ([row[0], *"pppp", *row[1:], *"xxxxxxx"] for row in [fields, *rows])
            write(f"set/snli_1.0_{split}.txt", lines(map("\t".join, cells), "\r\n"))
        else:
            for name, column in zip(("labels", "s1", "s2"), zip(*rows, strict=True), strict=True):
                write(f"set/{name}.{split}", lines(column))
    return f"{FEDERATED} data.path=set"


def tweet(number):
    date = "Mon Apr 06 22:19:45 PDT 2009"
    return [str(number), date, "NO_QUERY", f"u{number % 5}", sentence(number)]


@sample("federated-sentiment140")
def sentiment140():
    for name, numbers in {
        "training.processed": range(40),
        "testdata.manual": range(40, 50),
    }.items():
        rows = [[2 * (n % 3), *tweet(n)] for n in numbers]
        write(f"set/{name}.csv", delimited(rows, quoting=csv.QUOTE_ALL).encode("latin-1"))
    return f"{FEDERATED} data.path=set"


@sample("federated-leaf", "tweets", "texts", "numbers")
def leaf(form):
    example = {"tweets": tweet, "texts": sentence, "numbers": lambda n: [n / 8, n % 3, 0.5]}[form]
    for name, numbers in {
        "train/a": range(20),
        "train/b": range(20, 40),
        "test/a": range(8),
    }.items():
        users = {
            f"u{own[0]}": {"x": [example(n) for n in own], "y": [n // 2 % 2 for n in own]}
            for own in (numbers[::2], numbers[1::2])
        }
        write(f"set/{name}.json", json.dumps({"users": list(users), "user_data": users}))
    return "task=federated data.path=set"


# Video question answering

VQA = "task=vqa data.frame_size=16"


def clips(pattern):
    """Copy ten stored GIF files, since the fingerprint covers their bytes."""
    for n in range(10):
        write(pattern.format(n), (HERE / f"format-1-data/gifs/{n:05}.gif").read_bytes())


def question(number):
    return {"question": f"What is {sentence(number)}?", "answer": WORDS[number % 3]}


@sample("vqa", *FORMS)
def vqa_table(form):
    clips("set/clips/{}.gif" if form == "folder" else "clips/{}.gif")
    records = [{"video": f"clips/{n % 10}.gif", **question(n)} for n in range(30)]
    return f"{VQA} data.path={table(form, records)}"


@sample("vqa-choices", "csv", "json", "parquet")
def choices(form):
    clips("videos/{}.gif")
    listed = "|".join(WORDS[:3]) if form == "csv" else WORDS[:3]
    records = [
        {"video": str(n % 10), **question(n), "choices": listed, "type": "ab"[n % 2]}
        for n in range(30)
    ]
    return f"{VQA} data.path={table(form, records)}"


@sample("vqa-tgif", "action", "count", "frameqa")
def tgif(subset):
    clips("set/gifs/tumblr_{}.gif")
    for split, numbers in {"Train": range(30), "Test": range(30, 36)}.items():
        records = []
        for n in numbers:
            own = {
                "action": {**{f"a{k + 1}": WORDS[k] for k in range(5)}, "answer": n % 5},
                "count": {"answer": 2 + n % 4},
                "frameqa": {"answer": WORDS[n % 3], "type": n % 4},
            }[subset]
            asked = {"gif_name": f"tumblr_{n % 10}", "question": question(n)["question"]}
            records.append({**asked, **own, "vid_id": f"V{n % 10}", "key": n})
        text = delimited(with_header(records), "\t", lineterminator="\r\n")
        write(f"set/annotations/{split}_{subset}_question.csv", text)
    return f"{VQA} data.path=set data.subset={subset}"


@sample("vqa-numbered", "msvd", "msrvtt")
def numbered(form):
    clips("set/video/-clip_{}.gif" if form == "msvd" else "set/video/video{}.gif")
    if form == "msvd":
        write("set/youtube_mapping.txt", lines(f"-clip_{n} vid{n}" for n in range(10)))
    more = {"category_id": 3} if form == "msrvtt" else {}
    for split, numbers in SIZES.items():
        records = [{"id": n, "video_id": n % 10, **question(n), **more} for n in numbers]
        table("json", records, f"set/{split}_qa")
    return f"{VQA} data.path=set"


@sample("vqa-rad")
def rad():
    clips("set/images/synpic{}.gif")
    for split, numbers in {"trainset": range(30), "testset": range(30, 36)}.items():
        records = [
            {
                **{"qid": n, "image_name": f"synpic{n % 10}.gif", "image_organ": "HEAD"},
                **question(n),
                **({"answer": 2} if n % 9 == 0 else {}),
                **{"answer_type": ("OPEN", "CLOSED")[n % 2], "phrase_type": "freeform"},
            }
            for n in numbers
        ]
        table("json", records, f"set/{split}")
    return f"{VQA} data.path=set"
