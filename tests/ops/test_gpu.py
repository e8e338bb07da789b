"""What only a real GPU can show: streams, graphs, several devices, and contention between atomics."""

import pytest
import torch

from mtdetr.ops import deformable_attention

from .cases import GPU_DTYPES, TOLERANCES, assert_correct, make_case, results, usual

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.mark.parametrize("queries", [300, 5600], ids=["decoder", "encoder"])
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
def test_matches_the_cpu_at_full_size(dtype, queries):
    case = make_case(usual(dtype), queries=queries, shapes=((50, 84), (25, 42), (13, 21), (7, 11)))
    for got, wanted in zip(results(case.to("cuda")), results(case), strict=True):
        tolerance = 2 * TOLERANCES[got.dtype] * wanted.abs().max().item()  # both sides round
        torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=tolerance)


def test_runs_on_the_current_stream_and_so_can_be_captured_in_a_graph():
    case = make_case(usual(torch.float16)).to("cuda")
    deformable_attention(*case.tensors, case.shapes)  # the self-check cannot run during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = deformable_attention(*case.tensors, case.shapes)
    case.tensors[0].neg_()
    graph.replay()
    assert_correct([output], case, count=1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_runs_on_the_tensors_device_and_leaves_the_current_one_alone():
    case = make_case(usual(torch.float16)).to("cuda:1")
    with torch.cuda.device(0):
        assert_correct(results(case), case)
        assert torch.cuda.current_device() == 0
