"""Tables of interactions, as people save them."""

import gzip
import json
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import shared
from rec_kit import Job, refuses, write

from raytrain.data import delimited, loaded
from raytrain.tasks.recommendation.config import InteractionData
from raytrain.tasks.recommendation.data.interactions import Needs, read
from raytrain.tasks.recommendation.data.sources import locate

ROWS = [
    ("007", "10", 4.5, 1705276800),
    ("7", "é1", 3.0, 1705363200),
    ("7", "10", 1.0, 1706745600),
    ("8", "010", 5.0, 1672531200),
]
HEADER = ("userId", "movieId", "rating", "timestamp")


def table(separator=",", header=HEADER, rating=str, time=str):
    rows = [(user, item, rating(stars), time(when)) for user, item, stars, when in ROWS]
    return "".join(separator.join(row) + "\n" for row in [*([header] if header else []), *rows])


def dated(form, **options):
    return table(time=lambda when: datetime.fromtimestamp(when, UTC).strftime(form), **options)


def load(path, **settings):
    rows, _ = read(locate(Path(path), False), InteractionData(**settings), Needs(*[False] * 4))
    ids = rows.user_ids.take(rows.user).to_pylist(), rows.item_ids.take(rows.item).to_pylist()
    return list(zip(*ids, *(c for c in (rows.rating, rows.time) if c is not None), strict=True))


CLEAN = table()
FORMS = {
    "commas": CLEAN,
    **{f"split by {sign!r}": table(sign) for sign in ("\t", ";", "|", " ", "   ", ", ")},
    **{f"no header, {sign!r}": table(sign, None) for sign in (",", "\t", "::", " ")},
    "atomic": table("\t", ("user_id:token", "item_id:token", "rating:float", "timestamp:float")),
    "case": table(header=("USER ID", " Item-Id", "Rating", "TIMESTAMP")),
    "unknown names": table(header=("who", "what", "how", "when")),
    "crlf and bom": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": table("\t").encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "quoted": '"' + table('","').replace("\n", '"\n"')[:-1],
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Ratings by user and item, 2024\n\n" + CLEAN,
    "title and no header": "My ratings\n" + table("\t", None),
    "excel's sep": "sep=;\n" + table(";"),
    "header again": CLEAN + ",".join(HEADER),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "decimal commas": table(";", rating=lambda stars: str(stars).replace(".", ",")),
    "grouped digits": table("\t", time="{:,}".format),
    "iso dates": dated("%Y-%m-%d"),
    "zoned times": dated("%Y-%m-%dT02:00:00+02:00"),
    "day first": dated("%d.%m.%Y %H:%M"),
    "month first": dated("%m/%d/%y"),
    "month names": dated("%d %b %Y"),
    "dates and no header": dated("%Y-%m-%d", header=None),
    "json lines": "\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form):
    assert load(write("table.txt", FORMS[form])) == ROWS


def test_parquet_keeps_text_and_takes_timestamps():
    data = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))
    pq.write_table(pa.table(data | {"timestamp": pa.array(data["timestamp"], "timestamp[s]")}), "t")
    assert load("t") == ROWS
    pq.write_table(pa.table({"item": [1.0, 2.0], "user": [7, 8]}), "t")
    assert load("t") == [("7", "1"), ("8", "2")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("ml-100k/u.data", table("\t", None)),
        ("ml-1m/ratings.dat", table("::", None)),
        ("ml-25m/ratings.csv", CLEAN),
        ("mine/mine.inter", FORMS["atomic"]),
    ],
)
def test_a_folder_stands_for_its_interactions(name, content):
    path = Path(write(f"download/{name}", content))
    for other in ("movies.csv", "users.dat", "README.txt", "u1.base", "u1.test"):
        write(path.with_name(other), "1,2\n")
    assert load(path.parent) == load("download") == ROWS


def test_blocks_do_not_change_rows_or_line_numbers(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 10)
    assert load(write("t.csv", CLEAN)) == ROWS
    assert load(write("t.csv", CLEAN + '9,1,2,"1,705,276,801"')) == [
        *ROWS,
        ("9", "1", 2, 1705276801),
    ]
    refuses(f"data.path={write('t.csv', CLEAN + '9,1,x,1')}", "line 6", "'x'")


@pytest.mark.parametrize("other", ["5", "0", "07", "-7", "12345678901"])
def test_numbered_ids_are_text_in_the_order_of_their_first_rows(other, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 10)
    users = ["9", "7", "9", "30", other, "7", "2"]
    path = Path(write("t.csv", "user,item\n" + "".join(f"{user},1\n" for user in users)))
    rows, _ = read(locate(path, False), InteractionData(), Needs(*[False] * 4))
    assert rows.user_ids.to_pylist() == list(dict.fromkeys(users))
    assert rows.user_ids.take(rows.user).to_pylist() == users


def test_the_choice_of_columns_is_printed_and_can_be_set():
    write("t.csv", "movie,note,customer\nm1,x,c1\nm2,y,c1\n")
    assert "user = 'customer', item = 'movie'. Not used: 'note'" in Job("data.path=t.csv").told
    assert load("t.csv", user="NOTE", item=3) == [("x", "c1"), ("y", "c1")]
    assert load(write("t.csv", CLEAN), rating="none", time="none") == [row[:2] for row in ROWS]


@pytest.mark.parametrize(
    ("content", "settings", "fragments"),
    [
        ("user_id,customer_id,item\n1,2,3\n", "", ["'user_id' and 'customer_id'", "data.user"]),
        ("a,b,c,d,e\n1,2,3,4,5\n", "", ["data.user and data.item"]),
        ("1,2,5000\n1,3,6000\n", "", ["column 3", "data.rating and data.time"]),
        ("1\n2\n", "", ["cannot tell the user"]),
        (CLEAN, "data.item=film", ["data.item='film'", "'movieId'"]),
        (CLEAN, "data.user=1 data.item=1", ["two settings name one column"]),
        ("user,item,date\n1,2,01/02/2024\n", "", ["line 2", "01/02/2024", "data.day_first"]),
        ("user,item,date\n1,2,2024-01-02\n1,3,soon\n", "", ["line 3", "'soon' is not a date"]),
        ("user,item,time\n1,2,5\n1,3,\n", "data.split=temporal", ["line 3", "no time"]),
        (
            'user;item;rating\n1;2;"1,234"\n',
            "",
            ["line 2", "could be 1234 or 1.234", "data.decimal"],
        ),
        ("user,item\n1,2\n1,2,3\n", "", ["line 3", "3 cells"]),
        ('user,item\n1,"2\n1,3\n', "", ["line 2", "a quote opens"]),
        ("user,item\n", "", ["no rows"]),
        ("", "", ["is empty"]),
        (b"PAR1 broken", "", ["damaged Parquet"]),
        (b"PK\x03\x04\x14\0\0\0\x08\0\x8d\xd8\xd8\x9d\0", "", ["Excel"]),
        ("user,item\n1," + "2" * 2**20, "", ["line 2", "limit"]),
        ("user,item" + ",x" * 2000 + "\n1,2\n", "", ["1,000 columns"]),
        ("user,item\n1,2\n", "data.min_rating=3", ["need ratings"]),
        ("user,item\n1,2\n", "eval.mode=labelled", ["needs ratings or labels"]),
        (CLEAN, "data.min_per_user=9", ["No interaction is left", "data.min_per_user=9"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_tables_name_the_cause(content, settings, fragments):
    refuses(f"data.path={write('t.csv', content)} {settings}", *fragments)


def test_bad_ratings_and_times_are_listed_or_skipped():
    bad = "9,a,,5\n9,b,good,5\n9,c,1e40,5\n9,d,3,\n9,e,3,soon\n" + "9,f,?,5\n" * 29
    write("t.csv", CLEAN.replace("\n", f"\n{bad}", 1))
    line = "data.split=temporal data.min_rating=1"
    listed = ["line 2: no rating", "'good' is not a number", "too large", "line 5: no time"]
    refuses(f"data.path=t.csv {line}", "34 of the rows", *listed, "14 more", "data.on_bad=skip")
    job = Job(f"data.path=t.csv {line} data.on_bad=skip")
    clean = Job(f"data.path={write('clean.csv', CLEAN)} {line}")
    assert (job.prepared.skipped, job.prepared.fingerprint) == (34, clean.prepared.fingerprint)
    assert "Skipped 34 of the rows" in job.told
    assert job.prepared.protocol["filtered"] == (
        f"bad ratings or times (data.on_bad=skip); {clean.prepared.protocol['filtered']}"
    )
    rows = [f"{n % 5}\t{n}\t{'good' if n == 7 else 4}\t{10**9 + n}\n" for n in range(60)]
    write("u.data", "".join(rows))
    assert Job("data.path=u.data data.on_bad=skip").prepared.skipped == 1
    write("t.csv", "user,item,rating\n1,2,good\n")
    refuses("data.path=t.csv data.on_bad=skip", "No row of", "data.rating")


def test_malformed_rows_are_listed_or_skipped_and_escaped_quotes_are_read():
    text = 'user;item\n"u";"\\"7\\""\n"u";"open\n"v";"8";"9"\n"# 1";"8"\n'
    refuses(f"data.path={write('t.csv', text)}", "line 3: a quote", "line 4: 3")
    assert load("t.csv", on_bad="skip") == [("u", '"7"'), ("# 1", "8")]
    assert Job("data.path=t.csv data.on_bad=skip").prepared.skipped == 2


def test_a_skipped_row_takes_its_history_with_it():
    for split in ("train", "test"):
        write(f"d/{split}.csv", "user,item_id_list,item,rating\nu,a b,c,bad\nu,d e,f,1\n")
    data = InteractionData(on_bad="skip")
    rows, summary = read(locate(Path("d"), False), data, Needs(True, False, False, True))
    assert (rows.item_ids.take(rows.item).to_pylist(), summary.skipped) == ([*"defdef"], 2)


def test_the_account_of_a_table_is_true_to_it():
    rows = "".join(f"{user},{n},Drama,1{n}.12.2009\n" for user in ("u", "v", "") for n in range(5))
    write("t.csv", f"Member,item,Genre,Watched On\n{rows}")
    job = Job("data.path=t.csv model.name=stamp")
    for words in (
        "Read 15 rows, 2 users and 5 items.",
        "removed 5 rows, 0 users and 0 items",
        "set data.time='Watched On'.",
        "by the order of rows",
        "a run of up to 50 interactions in training, and an interaction in validation",
    ):
        assert words in job.told
    job = Job("data.path=t.csv")
    assert job.prepared.protocol["filtered"] == "repeats of a user and item (data.dedupe=first)"
    assert "an interaction in training, and a user in validation" in job.told


def test_bad_paths_name_the_cause(monkeypatch):
    refuses("data.path=absent", "no file or folder", "absent")
    write("two/a.csv", CLEAN), write("two/b.csv", CLEAN)
    refuses("data.path=two", "which table", "a.csv", "data.train_files")
    monkeypatch.setattr(loaded, "free_memory", lambda: 100)
    refuses("data.path=two/a.csv", "too large", "its first 4 rows")


def test_a_broken_json_file_is_not_read_as_delimited_text():
    refuses(f"data.path={write('t.json', '{user: 1, item: 2}')}", "line 1", "not valid JSON")


def test_a_licence_is_no_table():
    write("d/LICENCE.txt", "Free, to all")
    write("d/mine.csv", CLEAN)
    assert load("d") == ROWS


def test_a_changed_file_is_read_again():
    before = Job(f"data.path={write('t.csv', CLEAN)}").prepared.fingerprint
    assert Job(f"data.path={write('moved.csv', CLEAN)}").prepared.fingerprint == before
    write("t.csv", CLEAN.replace("007", "008"))
    assert Job("data.path=t.csv").prepared.fingerprint != before


def test_ml_latest_small_and_a_spreadsheets_copy_of_it_are_the_same_data():
    folder = shared("ml-latest-small")
    _, *rows = (line.split(",") for line in (folder / "ratings.csv").read_text().splitlines())
    lines = ["Ratings, exported", "", "USERID;MOVIEID;RATING;DATE"]
    for user, item, stars, when in rows:
        date = datetime.fromtimestamp(int(when), UTC).strftime("%d.%m.%Y %H:%M:%S")
        lines.append(f"{user};{item};{stars.replace('.', ',')};{date}")
    write("copy.csv", "\r\n".join(lines).replace("\r\n7;", "\r\n;;;\r\n7;"))
    for settings in ("", "data.split=temporal data.min_rating=3.5"):
        clean, copy = (Job(f"data.path={path} {settings}") for path in (folder, "copy.csv"))
        assert "Read 100,004 rows, 671 users and 9,066 items." in clean.told
        assert copy.prepared.fingerprint == clean.prepared.fingerprint


@pytest.mark.parametrize("separator", [",", "\t", " ", ", "])
def test_an_id_that_is_a_usual_name_makes_no_header(separator):
    rows = [("ann", "lamp"), ("ann", "chair"), ("bob", "book"), ("bob", "lamp")]
    text = "".join(separator.join(row) + "\n" for row in rows)
    assert load(write("t.csv", text)) == rows
    assert load(write("t.csv", f"Purchases\nwho{separator}item\n{text}")) == rows


def write_records(name, records):
    if name.endswith(".parquet"):
        Path(name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist(records), name)
    elif name.endswith(".jsonl"):
        write(name, "\n".join(map(json.dumps, records)))
    else:
        lines = [records[0], *(record.values() for record in records)]
        write(name, "".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in lines))
    return name


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize(
    ("history", "ids"),
    [
        ([1, 2], "12"),
        (["x y", "z"], ["x y", "z"]),
        ([], ""),
        ("", ""),
        ("1 2", "12"),
        ("1|2", "12"),
    ],
)
def test_a_history_may_be_a_list_or_text(kind, history, ids):
    record = {"user": "u", "item_id_list": history, "item": 3}
    for split in ("train", "test"):
        write_records(f"d/{split}.{kind}", [record])
    rows, _ = read(locate(Path("d"), False), InteractionData(), Needs(True, False, False, True))
    assert rows.item_ids.take(rows.item).to_pylist() == [*ids, "3"] * 2


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_lists_are_refused_where_one_id_belongs(kind):
    for role, record in (
        ("item", {"user": "a", "items": ["x", "y"]}),
        ("user", {"user": [1, 2], "item": "x"}),
    ):
        refuses(f"data.path={write_records(f't.{kind}', [record])}", f"the {role}", f"data.{role}")
    write_records(f"t.{kind}", [{"user": "u", "item_id_list": [[1], [2]], "item": 3}])
    refuses(f"data.path=t.{kind} model.name=stamp", "flat list of ids")
    write_records(f"t.{kind}", [{"user": "u", "item": name} for name in ("[REC]", "[1]")])
    assert load(f"t.{kind}") == [("u", "[REC]"), ("u", "[1]")]


def test_other_nested_cells_name_the_cause():
    for cell in (["x"], {"id": 1}):
        write_records("t.jsonl", [{"user": "a", "item": "x"}, {"user": "a", "item": cell}])
        refuses("data.path=t.jsonl", "line 2", "data.item")
    write_records("t.parquet", [{"who": "a", "what": "x", "tags": [1]}])
    refuses("data.path=t.parquet", "'tags'", "data.rating")


@pytest.mark.parametrize("form", ["%y-%m-%d", "%y/%m/%d %H:%M", "%d.%m.%y"])
def test_short_dates_that_could_have_the_year_first_are_refused(form):
    refuses(f"data.path={write('t.csv', dated(form))}", "line 2", "four digits", "data.day_first")


def test_short_dates_are_read_once_the_setting_or_a_date_settles_them():
    assert load(write("t.csv", dated("%d.%m.%y")), day_first=True) == ROWS
    assert load(write("t.csv", "user,item,date\nu,a,31.01.70\n")) == [("u", "a", 30 * 86400)]


def test_the_released_values_module_reads_a_sheet():
    values = import_module("raytrain.tasks.recommendation.values")
    text = "user;rating;time\nu;4,5;31.01.1970\nv;good;02.01.1970\n"
    sheet = import_module("raytrain.data.columns").read_sheet(Path(write("t.csv", text)), ["user"])
    ratings = values.numbers(sheet, 1, "rating")
    assert (ratings[0], values.unreadable(sheet.columns[1], ratings).tolist()) == (4.5, [0, 1])
    assert "'good' is not a number" in values.fault(sheet.columns[1], 1, ratings[1], "rating")
    assert values.in_days(values.times(sheet, 2, None)).tolist() == [30, 1]
    assert list(map(values.mostly_dates, sheet.columns)) == [False, False, True]


def test_whole_numbers_of_any_size_may_meet_fractions_in_other_blocks_and_files(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 10)
    rows = [("1", "2", 5, 2**31 - 1), ("1", "03", 300, -(2**31)), ("u", "2", 1, 2**40)]
    for name, own in (("train", rows), ("val", rows[:1]), ("test", [("1", "3", 0.5, 1.5)])):
        write(f"d/{name}.csv", "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *own]))
    assert load("d") == [*rows, rows[0], ("1", "3", 0.5, 1.5)]
    write("t.csv", f"user,item,time\n1,a,{2**31 - 1}\n1,b,{-(2**31)}\n1,c,0\n")
    job = Job("data.path=t.csv data.split=temporal data.val=none data.test=none")
    assert job.histories("train") == {"1": "bca"}
