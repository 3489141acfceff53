import itertools
import time
from contextlib import closing

from rnnserve.api.errors import InputError
from rnnserve.cli.line_runs import answer_in_order


def test_refused_items_are_found_among_the_others():
    def answer(items):
        if any(item % 7 == 0 for item in items):
            raise InputError("no.")
        return [-item for item in items]

    blocks = [[1, InputError("unreadable."), *range(3, 12)], list(range(12, 30))]
    batches = answer_in_order(blocks, answer, name="f", batch_size=8, calls=3)
    expected = [f"f, line {n}: no." if n % 7 == 0 else str(-n) for n in range(1, 30)]
    expected[1] = "unreadable."
    assert [str(result) for batch in batches for result in batch] == expected


def test_reading_waits_for_a_slow_writer():
    read = itertools.count()
    endless = ([number] for number in read)
    with closing(answer_in_order(endless, list, name="f", batch_size=1, calls=2)) as batches:
        assert next(batches) == [0]
        time.sleep(0.2)
        assert next(read) < 20
