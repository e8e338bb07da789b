"""The server's rate under many clients, as a share of `pseudolabel`'s with the same model on the same machine.

    python benchmarks/serving.py RUN IMAGES

The two take turns on the same files. The clients run on this machine too, and parse every answer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3
from prometheus_client.parser import text_string_to_metric_families

import mtdetr
from mtdetr.data.listing import list_images
from mtdetr.runtimes.loading import load_fastest
from mtdetr.runtimes.messages import TOKEN_VARIABLE


def server_metrics(server: urllib3.HTTPConnectionPool) -> dict[str, float]:
    families = text_string_to_metric_families(server.request("GET", "/metrics").data.decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def label_here(model: mtdetr.Model, paths: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "images.txt").write_text("\n".join(map(str, paths)), encoding="utf-8")
        assert mtdetr.pseudolabel(Path(folder, "images.txt"), model, Path(folder, "pool")).labelled == len(paths)


def label_there(server: urllib3.HTTPConnectionPool, paths: list[Path], clients: int) -> None:
    def label(path: Path) -> None:
        assert server.request("POST", "/soft-labels", body=path.read_bytes()).json()["probs"]

    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(label, paths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--count", type=int, default=48, help="images a turn; on a GPU, take some thousands")
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    paths = list_images(options.images)[: options.count]

    os.environ.pop(TOKEN_VARIABLE, None)
    command = [sys.executable, "-m", "mtdetr_cli", "serve", "--model", options.model, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            model = load_fastest(options.model)
            server = urllib3.connection_from_url(json.loads(process.stdout.readline())["url"], maxsize=options.clients)
            ways: dict[str, Callable[[list[Path]], None]] = {
                "pseudolabel": lambda some: label_here(model, some),
                "serve": lambda some: label_there(server, some, options.clients),
            }
            for way in ways.values():
                way(paths[: options.clients // 2])
            wall, processor = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0.0)
            before = server_metrics(server)
            for name in [*ways] * options.turns:
                started = time.perf_counter(), time.process_time()
                ways[name](paths)
                wall[name] += time.perf_counter() - started[0]
                processor[name] += time.process_time() - started[1]
            spent = {name: value - before.get(name, 0) for name, value in server_metrics(server).items()}
        finally:
            process.terminate()

    processor["serve"] += spent.get("process_cpu_seconds_total", float("nan"))  # counted on Linux only
    images = len(paths) * options.turns
    print(f"{model.runtime.name} on {model.runtime.device}, {images} images, {options.clients} clients")
    for name in ways:
        print(f"{name:12}{images / wall[name]:8.2f} images/s{1000 * processor[name] / images:8.1f} ms of CPU an image")
    print(f"The server's mean batch: {spent['mtdetr_batch_size_sum'] / spent['mtdetr_batch_size_count']:.1f} images")
    print(
        f"The server's share of pseudolabel's rate: {wall['pseudolabel'] / wall['serve']:.0%} by the clock, "
        f"{processor['pseudolabel'] / processor['serve']:.0%} by CPU time"
    )


if __name__ == "__main__":
    main()
