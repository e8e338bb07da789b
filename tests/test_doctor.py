import json
import sys

import pytest
import torch

from mtdetr import doctor
from mtdetr_cli.main import main


@pytest.fixture(autouse=True)
def without_the_slow_extras(monkeypatch):
    for module in ("ray", "fiftyone"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delenv("FIFTYONE_DATABASE_URI", raising=False)
    monkeypatch.setattr(doctor.shutil, "which", lambda program: None)


def test_each_part_that_fails_comes_with_its_fix(capfd):
    assert main(["doctor", "--json"]) == 0
    checks = {check["name"]: check for check in json.loads(capfd.readouterr().out)["checks"]}
    assert checks["cpu"]["ok"] and checks["onnx on cpu"]["ok"]
    assert ("cuda" in checks) != torch.cuda.is_available()
    assert all(check["ok"] == (check["fix"] is None) for check in checks.values())
    assert ".[ray]" in checks["ray"]["fix"] and "mongodb" in checks["database"]["fix"]


def test_a_broken_kernel_is_found_and_sets_the_exit_code(capfd, monkeypatch):
    monkeypatch.setattr(doctor, "deformable_attention", lambda *arguments: torch.zeros(1))
    assert main(["doctor"]) == 1
    first, second, *rest = (" ".join(line.split()) for line in capfd.readouterr().out.splitlines())
    assert (first, second.split()[:3]) == (
        "no cpu Deformable attention gives wrong answers.",
        ["Fix:", "pip", "install"],
    )
    assert any(line.startswith("ok onnx on cpu") for line in rest)
