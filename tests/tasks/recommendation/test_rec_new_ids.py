"""New users from their histories, similar items, and new items from their attributes."""

import json
from pathlib import Path
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from harness import raytrain, weights
from rec_kit import SMALL, Job, refuses, write

from raytrain.tasks.recommendation.data import attributes

GENRES = ("jazz", "rock", "folk")
TASTES = "data.path=t.csv data.val=none data.test=none train.steps=60 optim.lr=0.03 predict.k=4"
SONGS = {f"{genre}{n}": [genre, f"take {n % 2}"] for genre in GENRES for n in [*range(12), 99]}
CSV = "Item ID,tags,title\n" + "".join(f"{k},{'|'.join(v)},Song {k}\n" for k, v in SONGS.items())


@pytest.fixture(autouse=True)
def listeners():
    plays = ((u, GENRES[u % 3], n) for u in range(300) for n in Random(u).sample(range(12), 7))
    write("t.csv", "user,item\n" + "".join(f"u{u},{genre}{n}\n" for u, genre, n in plays))


def asked(job, **request):
    return job.answers(json.dumps(request))[0]


@pytest.mark.parametrize("name", ["bpr", "neumf", "lightgcn", "als model.l2=3"])
def test_a_new_user_gets_the_taste_of_their_history(name):
    job = Job(f"model.name={name} {SMALL} {TASTES} train.batch_size=256").train()
    for genre in GENRES:
        history = [f"{genre}{n}" for n in range(5)]
        answer = asked(job, user="new", history=history)
        assert all(item.startswith(genre) and item not in history for item in answer["items"])
        assert list(answer) == ["user", "items", "scores"]
    known = asked(job, user="u0", history=["rock1"])
    assert known["items"][0].startswith("jazz") and "reads no history" in known["warning"]


@pytest.mark.parametrize("name", ["bpr", "neumf", "als model.l2=3", "itemknn", "ease", "sasrec"])
def test_similar_items_are_of_the_same_genre(name):
    job = Job(f"model.name={name} {SMALL} {TASTES} train.batch_size=256").train()
    rock, folk, unknown = job.answers("similar_to\nrock3\nfolk0\nnothing\n")
    assert (
        rock["items"] == asked(job, similar_to="rock3")["items"] and rock["similar_to"] == "rock3"
    )
    for answer, genre in ((rock, "rock"), (folk, "folk")):
        assert all(item.startswith(genre) for item in answer["items"][:2])
        assert answer["similar_to"] not in answer["items"] and "fallback" not in answer
    assert unknown["fallback"] and "'nothing'" in unknown["warning"]


def test_popularity_says_that_it_has_no_similar_items():
    answer = asked(Job(f"model.name=pop {TASTES}").train(), similar_to="rock3")
    assert answer["fallback"] and "cannot tell" in answer["warning"]


@pytest.mark.parametrize("loss", ["softmax", "sampled_softmax model.sparse=true", "bpr"])
def test_a_new_item_is_ranked_by_its_attributes(loss):
    line = f"model.name=gru4rec {SMALL} {TASTES} predict.k=39 model.loss={loss}"
    job = Job(f"{line} data.attributes={write('songs.csv', CSV)}").train()
    assert "3 new items join" in job.told
    for genre in GENRES:
        items = asked(job, history=[f"{genre}{n}" for n in (0, 5, 10)])["items"]
        first_other = next(n for n, item in enumerate(items) if not item.startswith(genre))
        assert items.index(f"{genre}99") < first_other


def test_new_items_do_not_change_training_and_workers_do_not_either():
    write("all.csv", CSV)
    write("old.csv", "".join(line for line in CSV.splitlines(True) if "99" not in line))
    line = f"model.name=stamp {SMALL} {TASTES} train.steps=1 train.precision=fp64"
    with_new, without = (Job(f"{line} data.attributes={name}") for name in ("all.csv", "old.csv"))
    moved = with_new.task.adapt(
        without.model.state_dict(), without.prepared.assets, with_new.model, {}
    )
    with_new.model.load_state_dict(moved)
    assert with_new.train().outcome.loss_total == pytest.approx(without.train().outcome.loss_total)
    line += " train.steps=4 data.attributes=all.csv model.loss=bpr model.sparse=true"
    for ranks in (1, 2):
        raytrain(f"submit task=recommendation {line} --name on{ranks}", ranks=ranks)
    torch.testing.assert_close(weights("on2"), weights("on1"), rtol=0, atol=1e-8)
    write("asked.txt", "similar_to\nfolk99\n")
    assert "fallback" not in raytrain("predict on2 asked.txt").out


FORMS = {
    "excel.csv": CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-16"),
    "long.tsv": "item\ttags\n" + "".join(f"{k}\t{x}\n" for k, v in SONGS.items() for x in v),
    "typed.csv": CSV.replace(",jazz", ",Jazz.", 3).replace(",rock", ",\uff52ock", 2),
    "lists.json": json.dumps(SONGS, indent=1),
    "objects.json": json.dumps({k: {"tags": v} for k, v in SONGS.items()}),
    "array.json": json.dumps([{"asin": k, "tags": [v]} for k, v in SONGS.items()]),
    "lines.jsonl": "".join(f"{json.dumps({'item': k, 'tags': v})}\n" for k, v in SONGS.items()),
    "songs.item": "item_id:token\ttags:token_seq\n"
    + "".join(f"{k}\t{a} {b.replace(' ', '')}\n" for k, (a, b) in SONGS.items()),
    "songs.parquet": "",
}


def described(path, more=""):
    return Job(f"model.name=stamp data.path=t.csv data.attributes={path} {more}")


@pytest.mark.parametrize("name", FORMS)
def test_attributes_are_read_as_people_save_them(name):
    write(name, FORMS[name])
    if name.endswith("parquet"):
        pq.write_table(pa.table({"item_id": list(SONGS), "tags": list(SONGS.values())}), name)
    clean, found = described(write("songs.csv", CSV)).catalogue, described(name).catalogue
    assert clean.attribute_names[1:4] == ["tags=folk", "tags=jazz", "tags=rock"]
    assert found.item_ids == clean.item_ids
    assert found.attributes.tolist() == clean.attributes.tolist()


def test_a_filtered_item_is_not_new_and_columns_can_be_chosen():
    with Path("t.csv").open("a") as file:
        file.write("u0,jazz99\n")
    path = write(
        "songs.csv", "item,a,b\n" + "".join(f"{k},{a},{b}\n" for k, (a, b) in SONGS.items())
    )
    job = described(path, "data.min_per_item=2 data.attribute_columns=b")
    assert job.catalogue.item_ids[36:] == ["rock99", "folk99"]
    assert job.catalogue.attribute_names == ["", "b=take 0", "b=take 1"]


def test_attributes_that_cannot_work_are_refused(monkeypatch):
    line = "model.name=stamp data.path=t.csv data.attributes="
    refuses(f"data.attributes={write('songs.csv', CSV)}", "bpr reads no data.attributes", "sasrec")
    refuses(f"{line}absent.csv", "there is no file")
    refuses(f"{line}songs.csv data.attribute_columns=year", "no 'year' column")
    refuses(line + write("a.csv", "song,tags\n1,x\n2,x\n"), "such as 'jazz")
    refuses(line + write("b.csv", "name,tags\njazz0,x\n"), "no 'item' column")
    refuses(line + write("c.csv", f"{CSV},rock,No id\n"), "line 41", "data.on_bad=skip")
    assert "Skipped 1 of the rows of attributes" in described("c.csv", "data.on_bad=skip").told
    monkeypatch.setattr(attributes, "MOST", 1)
    refuses(f"{line}songs.csv", "has 2 attributes", "data.attribute_columns")
