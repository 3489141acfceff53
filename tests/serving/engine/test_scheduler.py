import threading
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnserve.api.errors import OverloadedError, UnavailableError
from rnnserve.api.options import Options
from rnnserve.engine.scheduler import ENCODER_BUDGET, Request, Scheduler, WorkerState
from rnnserve.engine.search import Sentence


def request_of(count, rows=1, length=3, deadline=None):
    request = Request(deadline)
    for _ in range(count):
        request.add(Sentence([0] * length, Options()), SimpleNamespace(rows=rows))
    return request


ACTIONS = st.one_of(
    st.tuples(st.just("add"), st.integers(1, 9), st.integers(1, 8), st.integers(1, 700)),
    st.tuples(st.sampled_from(["finish", "withdraw"]), st.integers(0, 99)),
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(ACTIONS, max_size=40))
def test_limits_hold_and_every_sentence_starts_once_in_order(actions):
    scheduler = Scheduler(max_queue=20)
    sizes, started, withdrawn, running = {}, {}, set(), []

    def admit():
        if not (running or scheduler.waiting):
            return
        room = WorkerState(4 - len(running), 12 - sum(task.rows for task in running), len(running))
        tasks = scheduler.admit(room)
        assert len(tasks) <= room.free_slots and sum(task.rows for task in tasks) <= room.free_rows
        assert len(tasks) == 1 or sum(len(t.sentence.source) for t in tasks) <= ENCODER_BUDGET
        assert tasks or running
        for task in tasks:
            assert task.request not in withdrawn
            started[task.request].append(task.index)
        running.extend(tasks)

    def finish(index):
        running.pop(index % len(running))
        scheduler.release(1)

    for action, number, *shape in actions:
        if action == "add" and scheduler.waiting + number > 20:
            with pytest.raises(OverloadedError):
                scheduler.add(request_of(number, *shape))
        elif action == "add":
            scheduler.add(request := request_of(number, *shape))
            sizes[request], started[request] = number, []
        elif action == "finish" and running:
            finish(number)
        elif action == "withdraw" and sizes:
            withdrawn.add(request := list(sizes)[number % len(sizes)])
            scheduler.withdraw(request)
        admit()
        assert scheduler.waiting == sum(len(request.waiting) for request in sizes)
    while running:
        finish(0)
        admit()
    assert (scheduler.waiting, scheduler.running) == (0, 0)
    assert all(started[r] == list(range(size)) for r, size in sizes.items() if r not in withdrawn)


def test_a_large_request_does_not_starve_a_small_one():
    scheduler, large, small = Scheduler(1000), request_of(500), request_of(1)
    scheduler.add(large)
    scheduler.add(small)
    assert small in [task.request for task in scheduler.admit(WorkerState(2, 99, 0))]


def test_workers_share_a_request():
    scheduler = Scheduler(1000, workers=2)
    scheduler.add(request_of(10))
    assert [len(scheduler.admit(WorkerState(64, 320, 0))) for _ in range(2)] == [5, 5]


def test_only_requests_past_their_deadline_are_overdue():
    scheduler, soon = Scheduler(10), request_of(1, deadline=5)
    for request in (request_of(1, deadline=9), request_of(1), soon):
        scheduler.add(request)
    assert (scheduler.overdue(4), scheduler.overdue(6), scheduler.overdue(6)) == ([], [soon], [])


def test_a_waiting_caller_gets_in_when_there_is_room_and_none_after_closing():
    scheduler = Scheduler(2)
    scheduler.add(request_of(2))
    caller = threading.Thread(target=scheduler.add, args=[request_of(2), True])
    caller.start()
    scheduler.admit(WorkerState(2, 2, 0))
    caller.join()
    assert len(scheduler.close()) == 1
    with pytest.raises(UnavailableError):
        scheduler.add(request_of(1), wait=True)
