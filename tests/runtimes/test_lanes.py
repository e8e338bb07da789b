import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mtdetr.runtimes.lanes import in_lanes, lane_count
from mtdetr.runtimes.model import Model
from mtdetr.runtimes.streamlined_runtime import StreamlinedRuntime
from tests.runtimes.test_model import CPU, MIXED_SIZES, assert_same, picture
from tests.tiny import tiny_detector


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("threads", "lanes"), [(1, 1), (2, 2), (6, 3), (7, 1), (64, 4)])
def test_lanes_share_the_threads_evenly(threads, lanes, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert lane_count(CPU) == lanes


def test_lanes_run_at_once_and_leave_other_threads_their_cores(set_threads):
    set_threads(4)
    both = threading.Barrier(2, timeout=60)

    def work(item):
        both.wait()
        return item, torch.get_num_threads()

    assert list(in_lanes(work, iter(range(6)), 2)) == [(item, 2) for item in range(6)]
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 4
    assert list(in_lanes(lambda _: torch.get_num_threads(), iter(range(1)), 2)) == [4]


def test_a_stream_in_lanes_gives_each_image_its_own_outcome(set_threads):
    model = Model(StreamlinedRuntime(tiny_detector("refined"), CPU))
    pictures = [picture(*size) for size in MIXED_SIZES]
    expected = [model.predict(each)[0] for each in pictures]
    set_threads(2)
    assert model.lanes == 2
    outcomes = dict(model.stream([*pictures, b"no picture"], batch_size=1))
    assert outcomes.pop(len(pictures)).reason == "not an image file"
    for index, result in enumerate(expected):
        assert_same(outcomes[index], result)
