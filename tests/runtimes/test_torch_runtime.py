import pytest
import torch

from mtdetr.errors import UserError
from mtdetr.runtimes.torch_runtime import TorchRuntime
from tests.tiny import tiny_detector


def test_a_batch_that_runs_out_of_memory_is_split():
    detector, images = tiny_detector("plain"), torch.randint(0, 256, (5, 3, 96, 96), dtype=torch.uint8)
    runtime = TorchRuntime(detector, torch.device("cpu"))
    whole, room = runtime(images), 2

    def limit(_, inputs):
        if len(inputs[0]) > room:
            raise torch.OutOfMemoryError

    detector.backbone.register_forward_pre_hook(limit)
    torch.testing.assert_close(runtime(images), whole, atol=1e-4, rtol=0)
    room = 0
    with pytest.raises(UserError, match="One image"):
        runtime(images)
