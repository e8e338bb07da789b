"""`pseudolabel` on two CPU cores, from JPEG files to Parquet."""

import torch
import transformers
from peer import save_random_model
from rows import Row
from workloads import disagreement, label, load_peer, peer_loop, save_preset, write_photos

import mtdetr
from mtdetr.model.sources import read_detector
from mtdetr.runtimes.torch_runtime import TorchRuntime

CPU, CORES = torch.device("cpu"), 2


def against_transformers(folder, paths, shape, targets):
    size = {"shortest_edge": shape[0], "longest_edge": shape[1]}
    transformers.DeformableDetrImageProcessor(size=size).save_pretrained(folder)
    model, peer = mtdetr.load(folder, device="cpu"), load_peer(folder)
    model.predict(paths[0])
    ours, results = label(model, paths)
    peer_loop(*peer, paths[:1])
    theirs, outputs = peer_loop(*peer, paths)
    work = f"pseudolabel on {torch.get_num_threads()} CPU threads, paper model, {shape[0]}x{shape[1]}"
    return Row(work, "img/s", ours, {"transformers loop": theirs}, True, *targets, disagreement(results, outputs, 1e-4))


def against_the_plain_detector(preset, paths, scratch):
    """`transformers` has no such model."""
    file = save_preset(preset, scratch / f"{preset}.safetensors")
    rates, embeddings = [], []
    for model in (mtdetr.load(file, device="cpu"), mtdetr.Model(TorchRuntime(read_detector(file), CPU))):
        model.predict(paths[0])
        rate, results = label(model, paths)
        rates.append(rate)
        embeddings.append(torch.stack([torch.tensor(result.embedding) for result in results]))
    torch.testing.assert_close(*embeddings, atol=1e-5, rtol=0)
    work = f"pseudolabel on {torch.get_num_threads()} CPU threads, {preset} preset, 640x480"
    difference = (embeddings[0] - embeddings[1]).abs().max().item()
    return Row(
        work, "img/s", rates[0], {"the detector as it trains, in one lane": rates[1]}, True, None, None, difference
    )


def rows(device, tiny, scratch):
    threads = torch.get_num_threads()
    torch.set_num_threads(min(CORES, threads))
    try:
        folder = save_random_model(scratch / "model", tiny)
        cases = [(2, (120, 72), (96, 160))] if tiny else [(2, (1000, 600), (800, 1333)), (8, (640, 640), (512, 512))]
        for count, size, shape in cases:
            paths = write_photos(scratch / str(shape[0]), count, size)
            yield against_transformers(folder, paths, shape, (None, None) if tiny else (1.6, 2))
        for preset, count in [("small", 2)] if tiny else [("small", 48), ("default", 10)]:
            yield against_the_plain_detector(preset, write_photos(scratch / preset, count, (640, 480)), scratch)
    finally:
        torch.set_num_threads(threads)
