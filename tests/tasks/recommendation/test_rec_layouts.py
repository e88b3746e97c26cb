"""The layouts of public data sets, and columns that are not what they seem."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import shared
from rec_kit import Job, refuses, write

from raytrain.config import values
from raytrain.errors import UsageError
from raytrain.settings import registry

WHOLE = "data.val=none data.test=none data.split=temporal"
DRAW = random.Random(3)
LISTS = {str(u): [str(i) for i in DRAW.sample(range(11, 90), 2 + u % 7)] for u in range(12)}
PAIRS = [(user, item) for user, items in LISTS.items() for item in items]


def lines(lists, between=" ", after=None):
    return "".join(f"{u}{after or between}{between.join(each)}\n" for u, each in lists.items())


def table(pairs):
    return "user,item\n" + "".join(f"{user},{item}\n" for user, item in pairs)


def scored(job, path, **changes):
    task = registry.configure(values(job.task.config) | changes)
    new = task.prepare_new(Path(path), "test", job.prepared.assets, Path("cache"), print)
    return new, task.open(new.folder, "test")


def candidates(data):
    lists, catalogue = data.candidates(data.ranges), data.catalogue
    found = {}
    for owner, item in zip(lists.owner, lists.item, strict=True):
        user = catalogue.user_ids[data.ranges.user[owner]]
        found.setdefault(user, set()).add(catalogue.item_ids[item])
    return found


@pytest.mark.parametrize(
    "text",
    [
        *(lines(LISTS, sign) for sign in (" ", "\t", ",", ";", ", ")),
        lines(LISTS, " ", "\t"),
        lines(LISTS, ",", "\t"),
        "user,items\n" + lines(LISTS, ","),
        lines(LISTS).replace("\n", " \r\n").encode("utf-16"),
        "Baskets by customer\n" + lines(LISTS) + "\n# exported\n99\n",
    ],
    ids=range(10),
)
def test_a_line_may_be_a_user_and_their_items(text):
    job = Job(f"data.path={write('t.txt', text)} {WHOLE}")
    assert job.rows("train") == PAIRS
    assert "a user and then their items" in job.told and "no times" not in job.told


def test_the_training_file_settles_short_lines_and_new_data_may_have_them():
    write("d/train.txt", lines(LISTS))
    write("d/user_list.txt", "org_id remap_id\nann 0\n")
    held = {user: [LISTS[str(11 - int(user))][n] for n in (0, 1)] for user in LISTS}
    write("d/test.txt", lines(held))
    job = Job("data.path=d data.val=none")
    assert sorted(job.rows("test")) == sorted((u, i) for u in held for i in held[u])
    assert f"{len(PAIRS)} train, 24 test" in job.told and "not used: user_list.txt" in job.told
    with pytest.raises(UsageError, match=r"data\.layout=lists"):
        scored(job, "d/test.txt")
    assert len(scored(job, "d/test.txt", **{"data.layout": "lists"})[1].catalogue.rows(2)[1]) == 24
    write("short.txt", lines({u: items[: 1 + int(u) % 2] for u, items in held.items()}))
    assert len(scored(job, "short.txt")[1].catalogue.rows(2)[1]) == 18
    write("d/test.txt", "".join(f"{user} {held[user][0]} 4\n" for user in held))
    assert len(Job("data.path=d").rows("test")) == 12


def test_a_setting_reads_lists_that_do_not_show_themselves():
    records = [{"user": user, "items": list(map(int, items))} for user, items in LISTS.items()]
    write("t.jsonl", "\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), "t.parquet")
    write("cell.csv", "user_id,item_id\n" + lines(LISTS, " ", ","))
    write("one.csv", "user,items\n" + lines(LISTS, "|", ","))
    for name in ("t.jsonl", "t.parquet", "cell.csv", "one.csv"):
        refuses(f"data.path={name}", "data.layout=lists")
        assert Job(f"data.path={name} data.layout=lists {WHOLE}").rows("train") == PAIRS
    write("even.txt", lines({user: [*"abcde"] for user in LISTS}))
    refuses("data.path=even.txt", "data.layout=lists")
    assert len(Job(f"data.path=even.txt data.layout=lists {WHOLE}").rows("train")) == 60


def test_lines_that_only_resemble_lists_are_not_read_as_them():
    write("t.txt", "".join(f"{n} {n + 20}{' 4.5' * (n % 3 > 0)}\n" for n in range(0, 60, 2)))
    assert len(Job(f"data.path=t.txt {WHOLE}").rows("train")) == 30
    write("t.txt", lines({str(n): [str(20 + i) for i in range(n)] for n in range(2, 12)}))
    refuses("data.path=t.txt", "the number of its items")
    write("t.txt", lines({user: [f"{i}:4" for i in items] for user, items in LISTS.items()}))
    refuses("data.path=t.txt", "an item with a rating")


def test_predict_takes_a_user_and_their_items():
    job = Job(f"data.path={write('t.txt', lines(LISTS))} model.name=ease predict.k=3").train()
    history = LISTS["5"][:3]
    [expected] = job.answers(json.dumps({"user": "new", "history": history}))
    assert "fallback" not in expected
    for text in (lines({"new": history}), lines({"new": history}, " ", "\t")):
        assert job.answers(text) == [expected]
    assert job.answers("Ann B Lee\n")[0]["user"] == "Ann B Lee"


def test_the_published_lists_have_their_published_counts():
    job = Job(f"data.path={shared('gowalla')} data.val=none model.name=pop")
    assert "810,128 train, 0 val, 217,242 test" in job.told
    assert (job.catalogue.users, job.catalogue.items) == (29_858, 40_981)
    job = Job(f"data.path={shared('amazon-beauty')} model.name=stamp")
    assert "Read 198,502 rows, 22,363 users and 12,101 items." in job.told
    assert job.rows("test")[:2] == [("1", "5"), ("2", "11")]


NEGATIVES = {user: {f"{100 + int(user) + n}" for n in range(4)} for user in LISTS}
EXPECTED = {user: {"7", *negatives} for user, negatives in NEGATIVES.items()}


def ncf(form="({},7)\t{}\n", between="\t"):
    write("d/x.train.rating", "".join(f"{u}\t{i}\t5\t{10**9 + int(i)}\n" for u, i in PAIRS))
    write("d/x.test.rating", "".join(f"{user}\t7\t5\t{2 * 10**9}\n" for user in LISTS))
    listed = (form.format(u, between.join(sorted(n))) for u, n in reversed(NEGATIVES.items()))
    write("d/x.test.negative", "".join(listed))


@pytest.mark.parametrize(
    ("form", "between", "model"),
    [("({},7)\t{}\n", "\t", "bpr"), ("({}, 7) {}\r\n", " ", "stamp"), ("{},{}\n", ",", "pop")],
)
def test_a_test_is_ranked_among_its_given_negatives(form, between, model):
    ncf(form, between)
    job = Job(f"data.path=d model.name={model} train.steps=1").train()
    assert job.task.config.eval.mode == "given"
    assert "the data's 4 negatives for each target, in val drawn uniformly" in job.told
    assert candidates(job.open("test")) == EXPECTED
    assert list(map(set, job.lists())) == list(EXPECTED.values())
    assert job.scores()["hit_at_10"] == job.scores()["baseline/hit_at_10"] == 1
    assert max(map(len, job.lists("val"))) == 5
    for path in ("d", "d/x.test.rating"):
        assert candidates(scored(job, path)[1]) == EXPECTED


def test_given_negatives_follow_the_settings_and_must_be_complete():
    ncf()
    job = Job("data.path=d")
    full = Job("data.path=d eval.mode=full")
    assert full.prepared.fingerprint == job.prepared.fingerprint and len(full.lists()[0]) == 10
    assert "not used: x.test.negative" in Job("data.path=d data.negatives=none").told
    refuses("data.path=d data.negatives=none eval.mode=given", "it has none")
    with pytest.raises(UsageError, match=r"eval\.mode=full"):
        scored(job, write("new.csv", table(PAIRS)))
    Path("d/x.test.rating").unlink()
    assert candidates(Job("data.path=d").open("test")) == EXPECTED
    ncf()
    write("d/x.test.negative", "(0,7)\t1\t2\n")
    refuses("data.path=d", "no negatives for the user '1'", "data.negatives=none")
    write("s/Toys.txt", lines(LISTS)), write("s/Toys_sample.txt", lines(NEGATIVES))
    job = Job("data.path=s model.name=stamp data.negatives=Toys_sample.txt")
    tested = [user for user, items in LISTS.items() if len(items) > 2]
    assert candidates(job.open("test")) == {u: {LISTS[u][-1], *NEGATIVES[u]} for u in tested}
    assert "2 of its lists belong to no test row" in job.told


def test_shards_globs_and_named_files_are_one_table():
    held = [(user, "7") for user in LISTS]
    write("one/train.csv", table(PAIRS)), write("one/test.csv", table(held))
    expected = Job("data.path=one").prepared.fingerprint
    Path("hub/data").mkdir(parents=True)
    parts = {"train-00000-of-00002": PAIRS[:9], "train-00001-of-00002": PAIRS[9:], "test-0": held}
    for name, pairs in parts.items():
        rows = [{"user": user, "item": item} for user, item in pairs]
        pq.write_table(pa.Table.from_pylist(rows), f"hub/data/{name}.parquet")
    write("own/a1.csv", table(PAIRS[:9])), write("own/a2.csv", table(PAIRS[9:]))
    write("own/b.csv", table(held))
    for line in (
        "=hub",
        "=hub/data/*.parquet",
        "=own data.train_files=a*.csv data.test_files=b.csv",
    ):
        assert (job := Job(f"data.path{line}")).prepared.fingerprint == expected
    assert scored(job, "hub")[0].examples == scored(job, "own/a*.csv")[0].examples == 12
    write("own/a2.csv", "user,item,rating\n1,2,3\n")
    refuses("data.path=own/a*.csv", "the same columns")


def test_what_is_not_used_is_named_and_a_test_is_not_trained_on():
    write("d/ratings.csv", table(PAIRS))
    assert "not used" not in Job("data.path=d").told
    write("d/old/more.inter", table(PAIRS))
    assert "looks like data and is not used: old/ (1 file)" in Job("data.path=d").told
    for name in ("a/testA.csv", "b/test/ratings.csv", "c/ratings.test"):
        refuses(f"data.path={write(name, table(PAIRS))[0]}", "never trained on")


def test_the_variants_of_a_product_are_one_item():
    rows = ({"asin": f"v{n}", "parent_asin": f"p{n % 3}", "user_id": n // 3} for n in range(9))
    write("t.jsonl", "\n".join(map(json.dumps, rows)))
    job = Job("data.path=t.jsonl")
    assert job.catalogue.items == 3 and "data.item=asin" in job.told
    assert Job("data.path=t.jsonl data.item=asin").catalogue.items == 9


def sessions(name, cell=str):
    """The first row of a session is its latest, and the last is of the day before."""
    events = [("c", 2, 11), ("a", 2, 9), ("b", 2, 10), ("z", 1, 23)]
    rows = (f"{s},{i},2021-05-0{day},{cell(hour)}\n" for s in "uvw" for i, day, hour in events)
    return write("t.csv", f"session_id,item_id,eventdate,{name}\n" + "".join(rows))


@pytest.mark.parametrize(
    ("name", "cell", "setting"),
    [("timeframe", str, ""), ("time_ms", str, ""), ("at", "{}:30".format, "data.order=at")],
)
def test_a_finer_column_orders_the_rows_of_a_day(name, cell, setting):
    job = Job(f"data.path={sessions(name, cell)} model.name=stamp {setting}")
    assert [job.histories(split)["v"] for split in ("train", "val", "test")] == [*"abc"]
    assert f"order = '{name}'" in job.told and "times tie" not in job.told


def test_times_that_all_tie_get_a_warning_where_the_order_counts():
    write("t.csv", "user,item,date\n" + "".join(f"{u},{i},2021-05-02\n" for u, i in PAIRS))
    for line in ("model.name=stamp", "data.split=temporal"):
        assert "For 12 of 12 users all times tie" in Job(f"data.path=t.csv {line}").told
    assert "times tie" not in Job("data.path=t.csv").told


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        ("2021-05-{:02}", "dates"),
        ("<b>{}</b>", "markup"),
        ("{}.5", "fractions"),
        ("it was fine " * 6 + "{}", "sentences"),
        ("b'\\x{:02}'", "bytes"),
    ],
)
def test_a_column_that_holds_no_ids_is_named(cell, kind):
    rows = "".join(f"u{n % 4}\t{cell.format(n)}\n" for n in range(1, 20))
    refuses(f"data.path={write('t.tsv', rows)}", f"holds {kind}", "data.item")
    assert f"holds {kind}" not in Job("data.path=t.tsv data.item=2").told
    write("t.tsv", f"user\titem\n{rows}")
    assert f"holds {kind}" in Job("data.path=t.tsv").told


def test_row_numbers_and_rounded_ids_are_named_and_pages_are_items():
    write("t.csv", "".join(f"{n},{u},{i}\n" for n, (u, i) in enumerate(PAIRS)))
    refuses("data.path=t.csv", "the numbers of the rows", "data.user")
    write("t.csv", table([*PAIRS, ("1", "9.78044E+12")]))
    assert "a spreadsheet has rounded" in Job("data.path=t.csv").told
    write("t.csv", table((user, f"https://shop.example/{item}") for user, item in PAIRS))
    assert not Job("data.path=t.csv").prepared.warnings


@pytest.mark.parametrize(
    ("cell", "item"),
    [
        (r'"\"07\""', '"07"'),
        (r'"07\"', "07\\"),
        (r'"7\" single"', '7" single'),
        (r'"7\"; red"', '7"; red'),
    ],
)
def test_a_backslash_before_a_quote_costs_no_row(cell, item):
    rows = [f'"{user}";"{each}";"5"\n' for user, each in PAIRS]
    rows.insert(9, f'"x";{cell};"5"\n')
    write("t.csv", '"User-ID";"ISBN";"Book-Rating"\n' + "".join(rows))
    job = Job(f"data.path=t.csv data.on_bad=skip {WHOLE}")
    assert sorted(job.rows("train")) == sorted([*PAIRS, ("x", item)])
