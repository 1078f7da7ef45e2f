import threading

import pytest

from nla_megatron.extraction.overlap import Consumer, ahead


def test_items_come_in_order_and_only_a_few_are_made_early():
    made = []
    with ahead((made.append(n) or n for n in range(1000)), 2) as items:
        assert [next(items) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert len(made) <= 7


def test_an_error_in_making_an_item_is_raised_in_its_place():
    with ahead((1 // n for n in (1, 0, 1)), 2) as items:
        assert next(items) == 1
        with pytest.raises(ZeroDivisionError):
            next(items)


def test_a_consumer_that_failed_stops_whoever_feeds_it():
    with Consumer(lambda items: 1 // next(items)) as consumer, pytest.raises(ZeroDivisionError):
        while True:
            consumer.put(0)


@pytest.mark.parametrize("finished", [False, True])
def test_a_consumer_sees_an_end_only_if_the_work_was_finished(finished):
    totals, threads = [], threading.active_count()
    with Consumer(lambda items: totals.append(sum(items))) as consumer:
        consumer.put(1)
        consumer.put(2)
        if finished:
            consumer.finish()
    assert (totals, threading.active_count()) == ([3] * finished, threads)
