"""What differs between CVAT and Label Studio, around FiftyOne's own integration of each."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from math import cos, inf, radians, sin
from typing import TYPE_CHECKING, Any, ClassVar

from mtdetr.console import say
from mtdetr.data.formats.fiftyone_schema import LABELS
from mtdetr.data.formats.turning import around_rotated
from mtdetr.data.images import Size
from mtdetr.errors import UserError
from mtdetr.text import counted, one_line

if TYPE_CHECKING:
    import fiftyone as fo

TIMEOUT_SECONDS = 10, 600
"""To connect, and for an answer."""


class Tool(ABC):
    name: str
    backend: str
    credentials: tuple[str, ...]
    options: ClassVar[dict[str, Any]] = {}
    most_images = most_bytes = inf
    """In one upload."""

    def check_credentials(self) -> None:
        """FiftyOne would ask for them on stdin, which hangs a script."""
        import fiftyone as fo

        given = fo.annotation_config.backends.get(self.backend, {})
        if missing := [f"FIFTYONE_{self.backend}_{key}".upper() for key in self.credentials if not given.get(key)]:
            raise UserError(f"{self.name} needs your credentials. Set {' and '.join(missing)}.")

    @contextmanager
    def talking_to(self, url: str) -> Iterator[None]:
        import requests

        try:
            yield
        except requests.RequestException as error:
            answer = error.response
            cause = type(error).__name__ if answer is None else f"{answer.status_code} {answer.text}"
            raise UserError(
                f"{self.name} at {url} failed: {one_line(cause)}\nCheck the address and your credentials."
            ) from None

    @abstractmethod
    def page(self, results: Any) -> str:
        """Where people find the images, after the server's address."""

    @abstractmethod
    def finished(self, results: Any) -> dict[str, list["fo.Detection"]]:
        """By the sample's id, the boxes of each image that its annotator has handed in."""

    def centre(self, x: float, y: float, width: float, height: float, degrees: float) -> tuple[float, float]:
        return x + width / 2, y + height / 2

    def upright(self, box: "fo.Detection", size: Size) -> "fo.Detection":
        """A box that was rotated becomes the upright one around it."""
        if degrees := box.get_attribute_value("rotation", 0):
            x, y, width, height = (part * side for part, side in zip(box.bounding_box, size * 2, strict=True))
            x, y = self.centre(x, y, width, height, degrees)
            if around := around_rotated((x - width / 2, y - height / 2, x + width / 2, y + height / 2), degrees):
                x0, y0, x1, y1 = (part / side for part, side in zip(around, size * 2, strict=True))
                box.bounding_box, box.rotation = [x0, y0, x1 - x0, y1 - y0], 0
        return box


class Cvat(Tool):
    name, backend, credentials = "CVAT", "cvat", ("username", "password")
    # A job is handed in as a whole, so small ones let work come home as it is done.
    options: ClassVar[dict[str, Any]] = {"segment_size": 25, "image_quality": 95}

    @contextmanager
    def talking_to(self, url: str) -> Iterator[None]:
        from fiftyone.core.utils import SetAttributes
        from fiftyone.utils.cvat import CVATAnnotationAPI

        def request(_: Any, method: Callable[..., Any], url: str, print_error_info: bool = True, **options: Any) -> Any:
            """FiftyOne's own checks no certificate, waits for ever, and prints the uploaded bytes after an error."""
            response = method(url, timeout=TIMEOUT_SECONDS, **options)
            response.raise_for_status()
            return response

        with super().talking_to(url), SetAttributes(CVATAnnotationAPI, _make_request=request):
            yield

    def page(self, results: Any) -> str:
        return f"/tasks/{results.task_ids[0]}"

    def finished(self, results: Any) -> dict[str, list["fo.Detection"]]:
        api, drawn = results.connect_to_api(), {}
        for task in filter(api.task_exists, results.task_ids):
            for job in results.job_ids[task]:
                for frame, count in self._shapes_handed_in(api, task, job).items():
                    drawn[results.frame_id_map[task][frame]["sample_id"]] = count
        boxes = results.backend.download_annotations(results).get(LABELS, {}).get("detections", {}) if drawn else {}
        # FiftyOne drops ellipses, lines, points and classes that were added in CVAT. They would become background.
        whole = [sample for sample, count in drawn.items() if len(boxes.get(sample, ())) >= count]
        if partial := len(drawn) - len(whole):
            say(
                f"Not receiving {counted(partial, 'finished image')} with shapes that are not boxes, polygons or masks "
                f"of the classes sent. Change those in {results.config.url}{self.page(results)}."
            )
        return {sample: list(boxes.get(sample, {}).values()) for sample in whole}

    def _shapes_handed_in(self, api: Any, task: int, job: int) -> dict[int, int]:
        """How many each frame has, if the job is completed."""
        progress = api.get(api.taskless_job_url(job)).json()
        if "completed" not in (progress.get("state"), progress.get("status")):
            return {}
        counts = Counter(shape["frame"] for shape in api.get(api.job_annotation_url(job)).json()["shapes"])
        # An annotator deletes a frame to set it aside, which doesn't say that it has no objects.
        deleted = api.get(api.task_data_meta_url(task)).json().get("deleted_frames", ())
        frames = range(progress["start_frame"], progress["stop_frame"] + 1)
        return {frame: counts[frame] for frame in frames if frame not in deleted}


class LabelStudio(Tool):
    name, backend, credentials = "Label Studio", "labelstudio", ("api_key",)
    most_images, most_bytes = 100, 250 * 10**6  # FiftyOne sends all in one request, and these are the server's limits.

    def check_credentials(self) -> None:
        if find_spec("label_studio_sdk") is None:
            raise UserError('Label Studio needs its client. Run: pip install "label-studio-sdk>=1,<2"')
        super().check_credentials()

    def page(self, results: Any) -> str:
        return f"/projects/{results.project_id}"

    def finished(self, results: Any) -> dict[str, list["fo.Detection"]]:
        """From one answer: the client takes a failed page for the last, and a second answer could lack images."""
        from fiftyone.utils.labelstudio import import_label_studio_annotation

        project = results.connect_to_api()._client.get_project(results.project_id)
        found = {}
        for task in project.get_tasks(selected_ids=list(results.uploaded_tasks)):
            # A skipped task has an empty annotation, which doesn't say that there are no objects.
            handed_in = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
            if handed_in and task["id"] in results.uploaded_tasks:
                shapes = max(handed_in, key=lambda annotation: annotation["updated_at"])["result"]
                boxes = [shape for shape in shapes if shape["type"] == "rectanglelabels"]
                found[results.uploaded_tasks[task["id"]]] = [import_label_studio_annotation(box)[1] for box in boxes]
        return found

    def centre(self, x: float, y: float, width: float, height: float, degrees: float) -> tuple[float, float]:
        """Here a box turns about its first corner."""
        along, across = cos(radians(degrees)), sin(radians(degrees))
        return x + (width * along - height * across) / 2, y + (width * across + height * along) / 2


TOOLS: dict[str, Tool] = {tool.backend: tool for tool in (Cvat(), LabelStudio())}
