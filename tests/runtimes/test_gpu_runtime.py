from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from mtdetr.runtimes import gpu_runtime
from mtdetr.runtimes.cuda_graphs import Recording
from mtdetr.runtimes.gpu_runtime import PASSES_BEFORE_COMPILING, PASSES_BEFORE_RECORDING, GpuRuntime
from mtdetr.runtimes.parity import TOLERANCES, compare, difference
from mtdetr.runtimes.torch_runtime import TorchRuntime
from tests.model.test_streamlining import CPU, batch
from tests.tiny import tiny_detector

LONG_JOB = 10**9


def run(runtime, images, passes=PASSES_BEFORE_COMPILING + 1):
    return [runtime(images) for _ in range(passes)][-1]


@pytest.mark.parametrize("variant", ["vit", "two_stage"])
def test_the_16_bit_network_compiles_as_one_graph(variant, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    runtime, images = GpuRuntime(tiny_detector(variant), CPU, torch.float16), batch(2, 96, 96)
    runtime.expect(LONG_JOB)
    run(runtime, images)
    assert compare(runtime, TorchRuntime(tiny_detector(variant), CPU), images, "fp16").within(TOLERANCES["fp16"])
    assert runtime.compiled_shapes == [images.shape] and len(graphs) == 1
    assert "arange" not in graphs[0].code.partition("topk")[0]  # the tables come from the cache


def test_only_a_shape_that_will_repay_it_is_compiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda network, **options: network)
    monkeypatch.setattr(gpu_runtime, "monotonic", partial(next, iter(range(10**6))))  # a pass takes a second
    runtime, common, rare = GpuRuntime(tiny_detector("plain"), CPU), batch(1, 32, 32), batch(1, 32, 64)
    run(runtime, common, 40)
    runtime.expect(100)
    run(runtime, common)
    assert runtime.compiled_shapes == []
    runtime.expect(400)
    run(runtime, rare)
    run(runtime, common)
    assert runtime.compiled_shapes == [common.shape]


def test_a_job_goes_on_without_any_recording_once_one_fails(monkeypatch, capsys):
    replays = []

    def record(recorder, network, example):
        if len(example) > 1:
            raise torch.OutOfMemoryError("no room")
        return Recording(network(example), lambda images: replays.append(images) or network(images))

    monkeypatch.setattr(gpu_runtime.Recorder, "record", record)
    runtime, one, two = GpuRuntime(tiny_detector("plain"), CPU), batch(1, 32, 32), batch(2, 32, 32)
    expected = run(runtime, one, PASSES_BEFORE_RECORDING + 1)
    run(runtime, two)
    torch.testing.assert_close(run(runtime, one), expected)
    assert len(replays) == 1 and capsys.readouterr().err.count("Going on without CUDA graphs. no room") == 1


def no_compiler(images):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize("fault", ["fails", "is wrong"])
def test_a_job_goes_on_if_compiling(fault, monkeypatch, capsys):
    def compile(network, **options):
        return no_compiler if fault == "fails" else lambda images: [output * 0.9 for output in network(images)]

    monkeypatch.setattr(torch, "compile", compile)
    runtime, images = GpuRuntime(tiny_detector("plain"), CPU), batch(1, 32, 32)
    expected = runtime(images)
    runtime.expect(LONG_JOB)
    torch.testing.assert_close(run(runtime, images, 2 * PASSES_BEFORE_COMPILING), expected)
    assert runtime.compiled_shapes == [] and capsys.readouterr().err.count("Going on without torch.compile") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "job"), [("vit", LONG_JOB), ("refined", LONG_JOB), ("refined", 0)])
def test_on_a_gpu_each_thread_gets_its_own_results_from_every_stage(variant, job, capsys):
    runtime = GpuRuntime(tiny_detector(variant), torch.device("cuda"))
    runtime.expect(job)
    batches = list(batch(60, 96, 96).split([2, 3] * 12))
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(runtime, batches))
    reference = TorchRuntime(tiny_detector(variant), CPU)
    assert (
        max(difference(ours, reference(each), "fp16").median_box for ours, each in zip(found, batches, strict=True))
        < 0.002
    )
    assert len(runtime.compiled_shapes) == 2 * bool(job) and "Going on without" not in capsys.readouterr().err
