"""What one waits for besides the network: a new process's first results, and files that are slow to decode."""

import subprocess
import sys
from time import perf_counter, process_time

import transformers
from peer import save_random_model
from PIL import Image
from rows import Row
from workloads import photo, save_preset, write_photos

import mtdetr

PREDICT = "import mtdetr, sys; mtdetr.load(sys.argv[1], device=sys.argv[3]).predict(sys.argv[2])[0].detections()"
PIPELINE = (
    "import sys, transformers; transformers.pipeline('object-detection', sys.argv[1], device=sys.argv[3])(sys.argv[2])"
)
FILES = {
    "A 12-megapixel JPEG": ((4032, 3024), "RGB", "photo.jpg"),
    "The same with odd sides": ((4031, 3023), "RGB", "cropped.jpg"),
    "A 1920x1080 PNG": ((1920, 1080), "RGB", "frame.png"),
    "The same with an opaque alpha channel": ((1920, 1080), "RGBA", "screen.png"),
}


def seconds(*arguments):
    started = perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return perf_counter() - started


def cpu_milliseconds(work, path):
    times = []
    for _ in range(3):
        started = process_time()
        pixels = work(path)
        times.append(1000 * (process_time() - started))
    return min(times), pixels


def rows(device, tiny, scratch):
    small, paper = save_preset("small", scratch / "small.safetensors"), save_random_model(scratch / "paper", tiny)
    paths = write_photos(scratch / "ten", 10, (640, 480))
    for source in (small, paper):  # The kernels are compiled once for each installation.
        mtdetr.load(source, device=str(device)).predict(photo((640, 8), 0))

    def cold(work, ours, peers):
        return Row(f"From start to exit: {work}", "s", ours, peers, False, None, None, None)

    command = "pseudolabel", scratch / "ten", "--model", small, "--out", scratch / "pool", "--device", device
    yield cold("import torch", seconds("-c", "import torch"), {})
    yield cold("mtdetr pseudolabel, 10 images, small", seconds("-m", "mtdetr_cli", *command), {})
    yield cold("predict, one image, small", seconds("-c", PREDICT, small, paths[0], device), {})
    ours, theirs = (seconds("-c", program, paper, paths[0], device) for program in (PREDICT, PIPELINE))
    yield cold("predict, one image, paper model", ours, {"transformers pipeline": theirs})

    model = mtdetr.load(save_preset("default", scratch / "default.safetensors"), device="cpu")
    processor = transformers.DeformableDetrImageProcessor(
        size={"height": 448, "width": 448}, do_rescale=False, do_normalize=False, do_pad=False
    )
    for work, (size, mode, name) in FILES.items():
        photo(size, 0).convert(mode).save(scratch / name, quality=92)
        ours, pixels = cpu_milliseconds(lambda path: model.prepare(path).pixels, scratch / name)
        theirs, expected = cpu_milliseconds(
            lambda path: processor(Image.open(path).convert("RGB"), return_tensors="pt").pixel_values[0], scratch / name
        )
        difference = (pixels.float() - expected).abs().mean().item()
        if not difference < 1.5:
            raise AssertionError(f"{name} is {difference:.1f} grey levels from the peer's on average")
        peers = {"Pillow and the transformers processor": theirs}
        yield Row(f"{work}, to 448x448", "ms of CPU", ours, peers, False, None, None, difference)
