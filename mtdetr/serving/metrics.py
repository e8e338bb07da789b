"""What a server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("mtdetr_requests", "Images posted, by HTTP status.", ["status"], registry=registry)
        self.request_seconds = Histogram("mtdetr_request_seconds", "From request to answer.", registry=registry)
        self.queue = Gauge("mtdetr_queue", "Images that are being uploaded, waiting or running.", registry=registry)
        self.batch_seconds = Histogram("mtdetr_batch_seconds", "One pass of the network.", registry=registry)
        self.batch_size = Histogram(
            "mtdetr_batch_size", "Images in one pass.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )
