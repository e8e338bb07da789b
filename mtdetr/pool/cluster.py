"""Labels on Ray Data. Actors return rows and this process writes them, so a retried task can't store one twice."""

import logging
import math
import pickle
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import ray
import torch
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from mtdetr.console import say
from mtdetr.errors import UserError
from mtdetr.pool.outcomes import Order, Outcome
from mtdetr.pool.worklist import Job
from mtdetr.runs import RunFolder
from mtdetr.runtimes.model import Model
from mtdetr.text import one_line

CORES_PER_CPU_ACTOR = 4
IMAGES_PER_TASK = {"cpu": 64, "cuda": 1024}
"""Some seconds of work: enough to fill the pipeline of decoding and batching, and little to lose."""
TASKS_PER_ACTOR = 4
COLUMN = "pickle"


def _packed(value: object) -> pa.Table:
    return pa.table({COLUMN: pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpacked(table: pa.Table) -> Iterator[Any]:
    return (item for packed in table[COLUMN] for item in pickle.loads(packed.as_py()))


def _model_files(source: str) -> dict[str, bytes]:
    """What the other nodes need of a model on this one. Empty for a name that each can look up itself."""
    path = Path(source)
    run = RunFolder(path)
    if run.teacher.is_file():
        # A node verifies an engine on the samples if it has not run on that kind of GPU.
        files = [run.record, run.teacher, *run.samples.glob("*.jpg"), *run.onnx.parent.glob("[!.]*")]
    elif path.is_dir():
        files = [*path.glob("*.json"), *path.glob("*.safetensors")]
    else:
        return {f"model{path.suffix}": path.read_bytes()} if path.is_file() else {}
    return {f"model/{file.relative_to(path).as_posix()}": file.read_bytes() for file in files if file.is_file()}


class Labeller:
    """The model loads with the first task, whose result can carry a user's mistake back as it is."""

    def __init__(self, order: Order, files: Any, device: str, threads: int) -> None:
        self._order, self._files, self._device = order, files, device
        self._model: Model | None = None
        torch.set_num_threads(threads)

    def _load(self) -> Model:
        files = ray.get(self._files)
        with TemporaryDirectory(prefix="mtdetr-") as folder:
            order = self._order
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
                order = replace(order, source=str(Path(folder, Path(name).parts[0])))
            return order.load(self._device)

    def __call__(self, jobs: pa.Table) -> pa.Table:
        try:
            self._model = self._model or self._load()
            return _packed(list(self._order.label(self._model, _unpacked(jobs))))
        except UserError as error:
            return _packed([UserError(str(error))])


def _staffing(device: str | None) -> tuple[str, int, int]:
    """The actors' device, how many the cluster can hold, and the cores of each."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if gpus and device != "cpu":
        # They reserve no cores, so that every GPU gets its actor; each has its share of them as threads.
        return "cuda", gpus, max(1, int(min(node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU"))))
    if device == "cuda":
        raise UserError("The Ray cluster has no GPU. Add a node with one, or use --device cpu.")
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not cores:
        raise UserError("No node of the Ray cluster offers a CPU. Start a worker node first.")
    each = min(CORES_PER_CPU_ACTOR, *cores)
    return "cpu", sum(count // each for count in cores), each


def label_on_ray(order: Order, jobs: Iterable[Job], count: int, device: str | None) -> Generator[Outcome, None, None]:
    device, actors, cores = _staffing(device)
    size = min(IMAGES_PER_TASK[device], math.ceil(count / (TASKS_PER_ACTOR * actors)))
    actors = min(actors, math.ceil(count / size))
    say(f"Labelling on Ray with {actors} {device} workers.")

    remaining = iter(jobs)
    tasks: list[Any] = [ray.put(_packed(task)) for task in iter(lambda: list(islice(remaining, size)), [])]
    dataset: ray.data.Dataset = ray.data.from_arrow_refs(tasks)
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    dataset = dataset.map_batches(
        Labeller,
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=actors),
        fn_constructor_args=(replace(order, share=count // actors), ray.put(_model_files(order.source)), device, cores),
        num_gpus=int(device == "cuda"),
        num_cpus=0 if device == "cuda" else cores,
    )
    log = logging.getLogger("ray.data")
    level = log.level
    log.setLevel(logging.CRITICAL)  # It narrates its plan, and prints a traceback for each fault that it gets over.
    try:
        for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcome in _unpacked(batch):
                if isinstance(outcome, UserError):
                    raise outcome
                yield outcome
    except (RayError, ExecutionTimeoutError) as error:
        raise UserError(
            f"Ray gave up: {one_line(error, end=True)}\n"
            "What was labelled is saved, and the same command labels the rest. Every node needs this mtdetr installed."
        ) from error
    finally:
        log.setLevel(level)
