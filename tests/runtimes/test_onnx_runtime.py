import onnx
import pytest
import torch

from mtdetr.errors import UserError
from mtdetr.runtimes.onnx_runtime import OnnxRuntime, import_onnxruntime
from mtdetr.runtimes.parity import TOLERANCES, compare
from mtdetr.runtimes.torch_runtime import TorchRuntime
from mtdetr_export.half import in_half_precision
from tests.export.exported import CPU, exported_run, graph, graph_bytes, pixels
from tests.tiny import tiny_detector

CUDA = torch.device("cuda")


@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_a_damaged_file_gives_two_lines_and_no_noise(kept_bytes, tmp_path, capfd):
    path = tmp_path / "model.onnx"
    path.write_bytes(graph_bytes("vit")[:kept_bytes])
    with pytest.raises(UserError, match=r"can't open .*model\.onnx.*\n.*mtdetr export[^\n]*$"):
        OnnxRuntime(path, CPU)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.ClearField("metadata_props"), "not written by mtdetr"),
        (lambda model: onnx.helper.set_model_props(model, {"mtdetr": "{"}), "damaged"),
        (lambda model: model.graph.output.pop(), "have been changed"),
    ],
)
def test_a_foreign_or_edited_file_is_refused(edit, message, tmp_path):
    model = graph()
    edit(model)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(UserError, match=message):
        OnnxRuntime(tmp_path / "model.onnx", CPU)


def test_input_that_the_file_rejects_is_a_user_error(tmp_path):
    with pytest.raises(UserError, match=r"on input \[1, 3, 64, 64\]"):
        OnnxRuntime(exported_run(tmp_path).onnx, CPU)(pixels(1, 64, 64))


def test_a_batch_that_runs_out_of_memory_is_split(tmp_path, monkeypatch):
    """The CPU's arena is given a limit. A GPU's is the same code."""
    onnxruntime, path, images = import_onnxruntime(), exported_run(tmp_path).onnx, pixels(48, 96, 96)
    whole, options = OnnxRuntime(path, CPU)(images), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: options)
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"max_mem": 16 * 2**20}))
    runtime = OnnxRuntime(path, CPU)
    with pytest.raises(torch.OutOfMemoryError):
        runtime._predict(images)
    torch.testing.assert_close(runtime(images), whole)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_never_turns_into_the_cpu(tmp_path):
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        OnnxRuntime(exported_run(tmp_path).onnx, CUDA)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_cuda_provider_gives_what_torch_gives(precision, tmp_path):
    if "CUDAExecutionProvider" not in import_onnxruntime().get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    model = graph("refined")
    onnx.save(model if precision == "fp32" else in_half_precision(model), tmp_path / "model.onnx")
    runtime = OnnxRuntime(tmp_path / "model.onnx", CUDA)
    reference = TorchRuntime(tiny_detector("refined"), CPU)
    assert compare(runtime, reference, pixels(3, 96, 128), precision).within(TOLERANCES[precision])
