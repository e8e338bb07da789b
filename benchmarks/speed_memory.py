"""The peak memory of `mtdetr pseudolabel` as a pool grows tenfold. A tiny network with large rows. Linux only."""

import subprocess
import sys

from rows import Row
from workloads import save_preset, write_photos

SETTINGS = {
    "model.backbone": "test_resnet",
    "model.width": 32,
    "model.feedforward": 32,
    "model.heads": 1,
    "model.encoder_layers": 0,
    "model.decoder_layers": 1,
    "image.size": 64,
    "image.max_size": 128,
}
CLASSES = 200
# Not getrusage, whose peak a process inherits from its parent.
THEN_STATUS = "from mtdetr_cli.main import main; assert not main(); print(open('/proc/self/status').read())"


def rows(device, tiny, scratch):
    model = save_preset("paper", scratch / "model.safetensors", SETTINGS, CLASSES)
    for count in (2, 20) if tiny else (1000, 10_000):
        write_photos(images := scratch / str(count), count, (160, 120))
        arguments = "pseudolabel", images, "--model", model, "--out", scratch / f"pool-{count}", "--device", device
        command = [sys.executable, "-c", THEN_STATUS, *map(str, arguments)]
        status = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        yield Row(f"Peak memory, {count:,} images", "MiB", peak, {}, False, None, None, None)
