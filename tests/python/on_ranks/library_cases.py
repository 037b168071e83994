"""`import lockstep`, with NumPy's arrays."""

import array
import collections
import gc
import os
import random
import threading
import time

import h5py
import numpy as np
import pytest

import lockstep as ls


def test_collectives_work_in_place(team):
    rank, size = team.rank, team.size
    wave = np.full((2, 3), rank + 1j)
    team.allreduce(wave)
    assert (wave == size * (size - 1) / 2 + size * 1j).all()
    plain = array.array("q", [rank])
    team.allreduce(plain, "max")
    assert plain[0] == size - 1
    flags = bytearray([rank == size - 1])
    team.broadcast(flags, size - 1)
    assert flags[0]

    everyones = np.zeros(size, np.int16)
    team.allgather(np.array(rank, np.int16), everyones)
    assert list(everyones) == list(range(size))
    counts = list(range(1, size + 1))
    parts = np.repeat(np.arange(size) == rank, counts).astype(np.float32)
    team.allgatherv(parts, counts)
    team.reduce_scatter(parts, counts)
    assert list(parts) == list(np.repeat(np.where(np.arange(size) == rank, size, 1), counts))
    received = np.zeros(size * (rank + 1))
    team.alltoall(np.full(sum(counts), 1.0 * rank), counts, received, [rank + 1] * size)
    assert list(received) == list(np.repeat(range(size), rank + 1))
    total = np.zeros(3)
    team.ordered_sum(np.ones((2, 3)), 2 * rank, total)
    assert (total == 2 * size).all()


def test_bad_arguments_say_what_is_wrong(team):
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    for given, phrase in [
        (np.zeros((3, 3)).T, "not contiguous"),
        (frozen, "read-?only"),
        ([1, 2], "is a list, not an array"),
        (np.array(["a"]), "cannot be shared"),
    ]:
        with pytest.raises(ls.InvalidArgumentError, match=phrase):
            team.allreduce(given)
    with pytest.raises(ValueError, match="expected sum, min, max"):
        team.allreduce(np.zeros(1), "mean")
    with pytest.raises(ValueError, match="must have .* elements of f64"):
        team.allgather(np.zeros(2), np.zeros(1))
    with pytest.raises(ValueError, match="NUL"):
        ls.Checkpoints("a\0b")
    with pytest.raises(TypeError, match="batch cannot be 2.5"):
        ls.Sampler(10, 2.5)
    if team.size > 1:
        with pytest.raises(ls.MismatchError, match="seed") as caught:
            ls.Sampler(10, 2, seed=team.rank)
        assert caught.value.code == "mismatch"


def test_arrays_are_adopted_and_lent_without_a_copy(team):
    weight = np.full((2, 3), team.rank, np.float32)
    model = ls.Replica([ls.parameter("w", weight), ls.table("t", dtype="f64", shape=(9, 2))])
    model.replicate(team.size - 1)
    assert (weight == team.size - 1).all()
    assert np.shares_memory(np.from_dlpack(model.values("w")), weight)
    model.begin()
    model.hand_over("w", np.full((2, 3), 2, np.float32))
    model.add_rows("t", np.array([7, 7]), np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"must be f64\[1, 2\]"):
        model.add_rows("t", np.array([7]), np.ones((2, 2)))
    model.add_loss(3)
    model.finish()
    assert [np.asarray(part).tolist() for part in model.rows("t")] == [[7], [[2, 2]]]
    assert (model.loss(), model.gradient_norm("t")) == (3, pytest.approx(8**0.5))
    assert model.latest() == ls.StepResults(1, 3, team.size, pytest.approx(32**0.5), 0)


def held(team):
    gc.collect()
    return sum(use["host_bytes"] for use in team.memory() if use["purpose"] == "values")


def test_a_dropped_replica_ends_only_once_no_rank_has_it_or_a_view_of_it(team):
    def make():
        return ls.Replica([ls.parameter("w", dtype="f32", shape=[2**20])])

    view = np.from_dlpack(make().values("w")) if team.rank == 0 else make() and None
    with_one = held(team)
    make().close()
    assert held(team) == with_one
    assert team.rank != 0 or view.sum() == 0
    del view
    assert held(team) == with_one  # The collector has run, and has ended nothing.
    with make() as model:
        assert held(team) == with_one
    assert held(team) <= with_one - 2**22
    with pytest.raises(ls.Error, match="has been closed"):
        model.begin()


def test_a_wait_lets_other_threads_run(team):
    if team.size == 1:
        pytest.skip("needs 2 ranks")
    # The last rank comes only once rank 0's other thread has run, which it can only in the wait.
    path = os.path.join(os.environ["TEST_SCRATCH"], "thread-ran")
    if team.rank == 0:
        threading.Timer(0.2, lambda: open(path, "w").close()).start()
    while team.rank == team.size - 1 and not os.path.exists(path):
        time.sleep(0.01)
    team.barrier()
    assert os.path.exists(path)


def test_a_forked_process_is_refused_and_does_no_harm(team):
    sampler = ls.Sampler(10, 5)
    if (child := os.fork()) == 0:
        try:
            sampler.next()
        except ls.Error as error:
            os._exit(7 if "forked" in str(error) and team.rank >= 0 else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    team.barrier()


def test_a_preview_leaves_the_sampler_where_it_is():
    sampler = ls.Sampler(23, 5, grain=2, seed=3, drop_last=True)
    sampler.next()
    assert list(sampler.preview()) == [sampler.next() for _ in range(3)]
    assert (sampler.epoch, sampler.batches, sampler.batches_per_epoch) == (1, 4, 4)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_states_come_back_with_their_types_and_without_pickle(team, folder):
    arrays = {"a.b": np.arange(6.0).reshape(2, 3).T, "a": {"b": np.array(1j)}, 1: np.array([True])}
    plain = {"n": 2**100, "x": (float("inf"), None, b"\0"), "é/%": collections.Counter({3: 1})}
    generators = {"a": np.random.default_rng(team.rank), "b": random.Random(team.rank)}
    with ls.Checkpoints(folder) as checkpoints:
        checkpoints.track(arrays=Holder(arrays), plain=dict(plain), **generators)
        checkpoints.track_per_rank(mine=Holder(np.arange(team.rank)))
        checkpoints.save(1)
    draws = [generator.random() for generator in generators.values()]

    items = {"arrays": Holder(), "plain": {}}
    with ls.Checkpoints(folder) as checkpoints:
        checkpoints.track(**items, **generators)
        checkpoints.track_per_rank(mine=(mine := Holder()))
        assert checkpoints.restore()
        np.testing.assert_equal(items["arrays"].state, arrays)
        assert items["arrays"].state[1].dtype == bool
        assert repr(items["plain"]) == repr(plain)
        assert list(mine.state) == list(range(team.rank))
        assert [generator.random() for generator in generators.values()] == draws
        items["plain"]["f"] = print
        with pytest.raises(ValueError, match=r"plain\['f'\] is a builtin.* only by pickling"):
            checkpoints.save(2)
        del items["plain"]["f"]
        items["arrays"].state = {"other": np.zeros(5)}
        checkpoints.save(2, score=0.5)
        checkpoints.rewind(1)
        np.testing.assert_equal(items["arrays"].state, arrays)
    with h5py.File(folder / "step-000000001.h5") as file:
        np.testing.assert_equal(file["arrays/arrays%2Fa.b"][()], arrays["a.b"])


def test_a_field_and_rows_are_restored_by_one_rank(team, alone, folder):
    block = np.pad(np.full((1, 4), team.rank), 1, constant_values=-1)
    commits = []
    with ls.Checkpoints(folder) as checkpoints:
        checkpoints.track_distributed(
            "u", block, shape=[team.size, 4], first=[team.rank, 0], halo=[1, 1]
        )
        checkpoints.track_rows("p", np.full((5, 2), 1.0 * team.rank), team.rank + 1)
        checkpoints.on_commit(commits.append)
        checkpoints.save(3)
    assert commits == [3]
    whole = np.zeros((team.size, 4), int)
    with ls.Checkpoints(folder, read_only=True, team=alone) as checkpoints:
        checkpoints.track_distributed("u", whole, shape=whole.shape, first=[0, 0])
        particles = np.zeros((checkpoints.peek_rows("p"), 2))
        rows = checkpoints.track_rows("p", particles)
        assert checkpoints.restore()
    assert (range(team.size) == whole.T).all()
    assert list(particles[: rows.count, 0]) == [r for r in range(team.size) for _ in range(r + 1)]
    file = ls.CheckpointFile(ls.list_checkpoints(folder)[-1])
    assert (file.step, file.ranks) == (3, team.size)
    np.testing.assert_equal(np.asarray(file.read("/arrays/u")), whole)


def test_a_model_is_exported_loaded_and_read_by_another_thread(team, folder):
    first, second = np.arange(4.0), np.zeros(4)
    model = ls.Replica([ls.parameter("w", first)])
    ls.export_parameters(model, folder, dtype="f32")
    other = ls.Replica([ls.parameter("w", second), ls.buffer("new", dtype="i64", shape=[])])
    assert ls.load_parameters(other, folder, strict=False) == ["new"]
    assert list(second) == list(first)

    snapshots = ls.Snapshots(model)
    copy = np.zeros(snapshots.nbytes, np.uint8)
    assert snapshots.read(copy) is None
    snapshots.publish(5)
    first[:] = 0
    assert snapshots.read(copy) == 5
    assert list(np.asarray(snapshots.view(copy, "w"))) == [0, 1, 2, 3]


def test_a_stop_that_one_rank_asks_for_reaches_all(team):
    with ls.Stop() as stop:
        if team.rank == team.size - 1:
            stop.request()
        assert any(stop.requested() for _ in range(1000))
        assert stop.reason == "caller"
