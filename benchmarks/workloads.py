"""The files and models that the labelling benchmarks run on, and the loop that a user of `transformers` writes."""

import os
from time import perf_counter

import numpy as np
import torch
import transformers
from PIL import Image

import mtdetr
from mtdetr.boxes import to_corners
from mtdetr.model.card import ModelCard
from mtdetr.model.detector import Detector
from mtdetr.model.heads import class_distribution
from mtdetr.model.weights import save_detector
from mtdetr.pool.store import open_pool
from mtdetr.settings import build_config

DISTINCT_FILES = 8


def photo(size, seed):
    """Noise at every scale, which compresses about as a photograph does."""
    random = np.random.default_rng(seed)
    picture = Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8)).resize(size)
    for step, share in ((64, 0.35), (16, 0.2), (4, 0.12), (2, 0.06)):
        grain = Image.fromarray(random.integers(0, 256, (size[1] // step + 1, size[0] // step + 1), np.uint8))
        picture = Image.blend(picture, grain.resize(size).convert("RGB"), share)
    return picture


def write_photos(folder, count, size, suffix=".jpg"):
    """All but the first few are links to those."""
    folder.mkdir()
    paths = [folder / f"{index:06}{suffix}" for index in range(count)]
    for index, path in enumerate(paths):
        if index < DISTINCT_FILES:
            photo(size, index).save(path, quality=90)
        else:
            os.link(paths[index % DISTINCT_FILES], path)
    return paths


def save_preset(preset, path, settings=None, classes=20):
    """An untrained model, which is as fast as a trained one."""
    config = build_config({"preset": preset}, settings or {})
    card = ModelCard(
        classes=tuple(map(str, range(classes))),
        category_ids=tuple(range(classes)),
        thresholds=(0.3,) * classes,
        model=config.model,
        image=config.image,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    )
    torch.manual_seed(0)
    save_detector(Detector(card), path)
    return path


def label(model, paths):
    """Images a second for a whole call of `pseudolabel`, and the results for the first few paths."""
    folder = paths[0].parent
    started = perf_counter()
    done = mtdetr.pseudolabel(folder, model, folder.with_name(f"pool-{started}"))
    rate = len(paths) / (perf_counter() - started)
    assert done.labelled == len(paths)
    first = [str(path.resolve()) for path in paths[:DISTINCT_FILES]]
    results = {row.path: row.result for row in open_pool(done).rows() if row.path in first}
    return rate, [results[path] for path in first]


def load_peer(folder):
    model = transformers.DeformableDetrForObjectDetection.from_pretrained(folder).eval()
    return model, transformers.DeformableDetrImageProcessor.from_pretrained(folder)


@torch.inference_mode()
def peer_loop(model, processor, paths):
    """Images a second, and each image's output. It stores nothing."""
    started = perf_counter()
    outputs = [model(**processor(Image.open(path).convert("RGB"), return_tensors="pt")) for path in paths]
    return len(paths) / (perf_counter() - started), [(output.pred_boxes[0], output.logits[0]) for output in outputs]


def disagreement(results, outputs, limit):
    """The largest, in a box's corner or a probability, between our results and the peer's boxes and logits."""
    ours = [np.hstack([each.boxes / ([each.width, each.height] * 2), each.probs]) for each in results]
    theirs = [torch.cat([to_corners(boxes).clamp(0, 1), class_distribution(logits)], 1) for boxes, logits in outputs]
    theirs = torch.stack(theirs[: len(ours)]).cpu().numpy()
    found, mixed_up = (np.abs(np.roll(ours, shift, 0) - theirs).max() for shift in (0, 1))
    if not found <= min(limit, mixed_up / 2):
        raise AssertionError(f"our results are {found:.2g} from the peer's, and {mixed_up:.2g} from another image's")
    return float(found)
