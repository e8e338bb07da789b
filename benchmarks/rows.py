"""One row of the table that `speed.py` prints."""

from dataclasses import dataclass


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: float
    peers: dict[str, float]
    """In the same unit, from the same run."""
    higher_is_better: bool
    must: float | None
    """The target, as a ratio to the best peer; with no peers, in `unit`."""
    goal: float | None
    difference: float | None
    """The largest disagreement between our outputs and a peer's."""
    note: str = ""

    def ratio(self, peer: str) -> float:
        return self.ours / self.peers[peer] if self.higher_is_better else self.peers[peer] / self.ours

    @property
    def verdict(self) -> str:
        score = min(map(self.ratio, self.peers), default=self.ours)
        if self.must is None:
            return ""
        return "goal met" if score >= (self.goal or self.must) else "must met" if score >= self.must else "missed"

    def __str__(self) -> str:
        times = "x" if self.peers else ""
        targets = f"(must {self.must:g}{times}, goal {self.goal or self.must:g}{times})" if self.must else ""
        lines = [f"{self.work}: {_figure(self.ours)} {self.unit}  {self.verdict} {targets}".rstrip()]
        lines += [
            f"    {self.ratio(peer):.2f}x {peer}: {_figure(value)} {self.unit}" for peer, value in self.peers.items()
        ]
        if self.difference is not None:
            lines.append(f"    outputs differ by {self.difference:.1e}")
        return "\n".join([*lines, f"    {self.note}"] if self.note else lines)
