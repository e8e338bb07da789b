"""A stand-in for torch's CUDA graphs, which ends a failed recording as torch does."""

import weakref
from contextlib import contextmanager

import pytest
import torch

from mtdetr.runtimes.cuda_graphs import Recorder


class Stream(torch.cpu.Stream):
    def synchronize(self):
        pass


class Graph:
    def replay(self):
        pass


@pytest.fixture
def graphs(monkeypatch):
    """Those that are still alive."""
    alive = weakref.WeakSet()

    @contextmanager
    def recording(graph, pool, stream, capture_error_mode):
        alive.add(graph)
        (context := torch.cpu.stream(stream)).__enter__()
        yield
        context.__exit__(None, None, None)

    stand_ins = {"Stream": Stream, "CUDAGraph": Graph, "graph": recording, "graph_pool_handle": tuple}
    for name, value in (stand_ins | {"stream": torch.cpu.stream, "current_stream": torch.cpu.current_stream}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    return alive


@pytest.fixture
def recorder(graphs):
    return Recorder(torch.device("cuda"))


def test_a_recording_that_is_replaced_lives_as_long_as_the_others(recorder, graphs):
    for _ in range(2):
        recorder.record(torch.neg, torch.ones(1))
    assert len(graphs) == 2


def test_a_failed_recording_gives_the_thread_its_stream_back(recorder):
    before, passes = torch.cpu.current_stream(), [None]
    with pytest.raises(IndexError):
        recorder.record(lambda batch: passes.pop(), torch.ones(1))
    assert torch.cpu.current_stream() is before


def test_what_is_recorded_in_inference_mode_replays_outside_it(recorder):
    with torch.inference_mode():
        replay = recorder.record(lambda batch: batch, torch.ones(1)).replay
    assert replay(torch.full((1,), 2.0)).item() == 2
