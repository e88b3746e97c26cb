"""Filters, splits and negatives."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rec_kit import Job, refuses, write, write_histories

from raytrain.engine.plan import stream
from raytrain.tasks.recommendation import prepare
from raytrain.tasks.recommendation.data.negatives import NegativeSampler
from raytrain.tasks.recommendation.data.splits import in_days
from raytrain.tasks.recommendation.models.base.ragged import Lists

WHOLE = "data.val=none data.test=none"
SPLITS = ("train", "val", "test")


def parts(job):
    return [job.histories(split) for split in SPLITS]


@pytest.mark.parametrize(
    ("rows", "sizes"), [(25, [21, 2, 2]), (5, [3, 1, 1]), (2, [1, 0, 1]), (1, [1, 0, 0])]
)
def test_shares_are_rounded_as_recbole_does(rows, sizes):
    job = Job(f"data.path={write_histories({'u': range(rows)})}")
    assert [len(job.rows(split)) for split in SPLITS] == sizes


def test_a_random_split_follows_the_data_seed_alone_and_loses_no_row():
    # data.seed also generates the sample, which would differ even if the split ignored it.
    line = f"data.path={write_histories(dict.fromkeys('uvw', range(30)))}"
    first, reseeded, other = (Job(f"{line} {seed}") for seed in ("", "seed=1", "data.seed=1"))
    assert first.rows("test") == reseeded.rows("test")
    assert set(first.rows("test")) != set(other.rows("test"))
    rows = [row for split in SPLITS for row in first.rows(split)]
    assert sorted(rows) == sorted(set(Job(f"{line} {WHOLE}").rows("train")))


def test_splits_in_time_hold_out_the_latest():
    write("t.csv", "user,item,time\nu,d,4\nu,a,1\nu,c,3\nu,b,2\nv,a,0\nv,b,9\nw,a,5\n")
    expected = [{"u": "ab", "v": "a", "w": "a"}, {"u": "c"}, {"u": "d", "v": "b"}]
    assert parts(Job("data.path=t.csv data.split=leave_one_out")) == expected
    assert parts(Job("data.path=t.csv data.split=temporal")) == expected
    job = Job("data.path=t.csv data.split=temporal data.per_user=false")
    assert parts(job) == [{"u": "abcd", "v": "a"}, {"w": "a"}, {"v": "b"}]
    assert "1 held-out users have no training rows" in job.told


def test_a_sequences_first_item_is_no_target():
    job = Job(f"model.name=stamp data.path={write_histories({'u': 'abcab', 'v': 'ab', 'w': 'a'})}")
    assert parts(job) == [{"u": "bc", "v": "b"}, {"u": "a"}, {"u": "b"}]
    refuses("model.name=stamp data.split=random", "in their order")


def test_a_window_takes_whole_visits_by_their_last_day_and_drops_new_items():
    visits = {"old": (0, "ab"), "s1": (10, "ab"), "s2": (12, "bc"), "s3": (14, "ca")}
    visits |= {"s4": (16, "azb"), "s5": (17, "za"), "late": (18, "ab")}
    rows = [f"{v},{item},2024-01-{day + 1:02}\n" for v, (day, s) in visits.items() for item in s]
    write("t.csv", "session_id,item_id,date\ns3,b,2024-01-12\n" + "".join(rows))
    line = "model.name=stamp data.path=t.csv data.split=window data.train_days=6 data.test_days=2"
    job = Job(f"{line} data.offset_days=4 data.shift_days=6 data.window=2")
    assert parts(job) == [{"s1": "b", "s2": "c"}, {"s3": "ca"}, {"s4": "b"}]
    assert "Removed 7 rows" in job.told
    refuses(f"{line} data.window=9", "data.window=9", "day 18")


@pytest.mark.parametrize(
    "times",
    [(1706659200, 1706832000), (1706659200e3, 1706832000e3), (20240131, 20240202), (45322, 45324)],
)
def test_days_are_told_from_the_size_of_the_times(times):
    assert np.ptp(in_days(np.array(times, float))) == 2


def test_rows_of_units_and_totals_are_skipped_and_counted():
    write("t.csv", "user,item,rating\n-,-,-\nu,-,3\nTotal,,3\n")
    job = Job("data.path=t.csv")
    assert (job.rows("train"), job.prepared.skipped) == ([("u", "-")], 2)


def test_filters_run_in_order_and_say_what_they_removed():
    write("t.csv", "user,item,rating,time\nu,a,5,2\nu,a,1,1\nu,b,4,3\n,c,5,4\nv,b,2,5\n")
    line = f"data.path=t.csv {WHOLE} data.min_rating=3"
    job = Job(line)
    assert job.histories("train") == {"u": "b"}
    assert job.prepared.skipped == 1
    assert "(data.dedupe=first): removed 1 row, 0 users and 0 items" in job.told
    assert "(data.min_rating=3): removed 2 rows, 1 user and 1 item" in job.told
    assert sorted(Job(f"{line} data.dedupe=last").rows("train")) == [("u", "a"), ("u", "b")]


def test_the_k_core_is_repeated_until_it_is_stable():
    path = write_histories({"u": "ab", "v": "ab", "w": "bc", "x": "cd", "y": "de"})
    job = Job(f"data.path={path} {WHOLE} data.min_per_user=2 data.min_per_item=2")
    assert sorted(job.rows("train")) == [("u", "a"), ("u", "b"), ("v", "a"), ("v", "b")]


def test_ids_that_an_atomic_file_does_not_list_can_be_dropped():
    write("d/d.inter", "user_id:token\titem_id:token\nu\ta\nu\tb\n")
    write("d/d.item", "item_id:token\ttitle:token_seq\nb\tThe Film\n")
    assert Job("data.path=d data.listed_only=true").catalogue.item_ids == ["b"]


def test_split_files_stay_as_they_are():
    for name, rows in (("train", "u\ta\nu\ta\nu\tb"), ("valid", "u\tc"), ("test", "u\ta")):
        write(f"d/d.{name}.inter", f"user_id:token\titem_id:token\n{rows}\n")
    job = Job("data.path=d data.min_per_user=50")
    assert [sorted(each["u"]) for each in parts(job)] == [["a", "a", "b"], ["c"], ["a"]]
    assert "are not filtered" in job.told
    assert "1 held-out interactions repeat" in job.told


def test_split_files_of_histories_have_one_target_a_row():
    for name, row in (("train", "1\ta b\tc"), ("test", "1\tc b a\tb")):
        write(
            f"d/d.{name}.inter", f"session_id:token\titem_id_list:token_seq\titem_id:token\n{row}"
        )
    job = Job("data.path=d model.name=stamp")
    assert [[item for _, item in job.rows(split)] for split in SPLITS] == [["c"], [], ["b"]]
    data = job.open("test")
    assert data.history(data.ranges.user, data.ranges.first).item.tolist() == [2, 1, 0]
    refuses("data.path=d", "sequential model")


def test_zero_ratings_that_would_count_as_interest_are_pointed_out():
    write("t.csv", "user,item,label\nu,a,1\nu,b,0\n")
    assert "1 rows have a rating of 0 or less" in Job("data.path=t.csv").told


@given(
    st.lists(st.sets(st.integers(0, 5)), min_size=1, max_size=4),
    st.none() | st.lists(st.integers(0, 3), min_size=6, max_size=6),
)
def test_negatives_are_unseen_and_follow_their_weights(seen, weights):
    lists = Lists.of([np.array(sorted(each), np.int64) for each in seen])
    sampler = NegativeSampler(lists, 6, weights and np.array(weights))
    drawn = sampler.draw(np.arange(len(seen)), stream(1, 0, len(seen)), 4000)
    for own, row in zip(seen, drawn, strict=True):
        left = {item: w for item, w in enumerate(weights or [1] * 6) if w and item not in own}
        expected = {item: w / sum(left.values()) for item, w in left.items()} or {-1: 1}
        shares = {item: count / 4000 for item, count in Counter(row.tolist()).items()}
        assert shares == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("name", ["bpr", "neumf", "stamp model.loss=bpr"])
def test_training_ends_for_a_user_who_has_seen_everything(name):
    path = write_histories({"all": "abc", "some": "ab"})
    job = Job(f"model.name={name} data.path={path} {WHOLE} train.steps=2 model.negatives=3")
    data = job.open("train")
    batch = data.batch(np.arange(len(data)), stream(0, 0, len(data)))
    assert {tuple(row[1:]) for row in batch.targets.items.tolist()} == {(-1, -1, -1), (2, 2, 2)}
    assert 0 < job.train().outcome.loss_total < 10


def test_the_batch_follows_the_data_unless_it_is_set(monkeypatch):
    def size(line=""):
        return Job(f"data.sample_users=1000 {WHOLE} {line}").task.config.train.batch_size

    rows = Job(f"data.sample_users=1000 {WHOLE}").prepared.examples["train"]
    assert size() == -(-rows // 10)
    monkeypatch.setattr(prepare, "FEWEST_STEPS", 1)
    assert size() == 8192
    monkeypatch.setattr(prepare, "MOST_STEPS", 2)
    assert size() == -(-rows // 2) > 8192
    assert size("train.batch_size=7") == 7


def test_an_id_like_a_missing_value_stays_and_is_pointed_out():
    rows = "".join(f"{n // 2};NA;{n};0;2016-05-09\n" for n in range(6))
    write("t.csv", f"session_id;user_id;item_id;timeframe;eventdate\n{rows}9;7;null;0;2016-05-09\n")
    job = Job("data.path=t.csv")
    assert job.catalogue.user_ids == ["NA", "7"]
    (warning,) = (each for each in job.prepared.warnings if "missing value" in each)
    assert "6 rows have the user 'NA'" in warning
    assert "data.user" in warning
    assert "missing value" not in Job("data.path=t.csv data.user=session_id").told
    write("t.csv", "user,item\nu,?\nv,?\n")
    assert "data.item" in Job("data.path=t.csv").told


def test_a_split_file_keeps_its_times_when_another_has_none():
    timed = "user,item,time,rating\nu,c,3,1\nu,a,1,1\nu,b,2,1\n"
    write("d/train.csv", timed), write("d/test.csv", "user,item\nu,z\nu,y\n")
    job = Job("data.path=d data.split=leave_one_out")
    assert parts(job) == [{"u": "ab"}, {"u": "c"}, {"u": "zy"}]
    assert "test.csv has no times" in job.told
    assert "The data has no times" not in job.told
    refuses("data.path=d eval.mode=labelled", "test.csv has no ratings", "data.rating")
    write("d/test.csv", timed), write("d/train.csv", "user,item\nu,z\nu,y\n")
    job = Job("data.path=d data.split=leave_one_out")
    assert parts(job) == [{"u": "z"}, {"u": "y"}, {"u": "abc"}]
    assert "train.csv has no times" in job.told


def test_settings_of_another_split_are_pointed_out():
    line = f"data.path={write_histories({'u': 'abc'})} data.train_days=30 data.per_user=false"
    told = Job(f"{line} data.window=2").told
    assert "data.split=random does not use data.window, data.train_days." in told
    assert "window does not use data.per_user." in Job(f"{line} data.split=window").told
