"""`version_1` holds a run that the first release stopped in its second stage and exported. It is never rewritten.

Its digest names images by file name alone, so that it can be moved. The pool of that version is in `pool/version_1`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mtdetr
from mtdetr.errors import UserError
from mtdetr.runs import RunFolder
from mtdetr.runtimes.engine_record import EngineRecord, record_path
from mtdetr.training import selection
from mtdetr.training.state import State

RUN = RunFolder(Path("run"))
NEWER = "format version 2, and this mtdetr reads up to version 1"


@pytest.fixture(autouse=True)
def stored(workdir, monkeypatch):
    shutil.copytree(Path(__file__).parent / "version_1", workdir, dirs_exist_ok=True)
    monkeypatch.setattr(selection, "_identity", lambda path: path.name.encode())


def newer(text):
    return json.dumps(json.loads(text) | {"format_version": 2})


@pytest.mark.parametrize("source", [RUN.path, RUN.teacher, RUN.onnx])
def test_a_model_predicts_what_it_did(source):
    model, then = mtdetr.load(source, device="cpu"), json.loads(Path("predicted.json").read_text())
    [now] = model.predict("data/val-0.png")
    assert (model.classes, model.card.category_ids) == (("red", "yellow"), (3, 70))
    ours, theirs = now.probs[:, 0].argsort(), np.array(then["probs"])[:, 0].argsort()  # top-k may reorder queries
    np.testing.assert_allclose(now.boxes[ours], np.array(then["boxes"])[theirs], atol=1e-3)
    np.testing.assert_allclose(now.probs[ours], np.array(then["probs"])[theirs], atol=1e-5)


def test_a_run_is_scored_and_its_export_is_still_current():
    assert mtdetr.evaluate(model=RUN.path).images == 2
    assert mtdetr.pseudolabel("unlabeled", RUN.path, device="cpu").runtime == "onnx"


def test_a_stopped_run_goes_on_with_its_own_settings(capfd):
    mtdetr.train(config=RUN.config, out=RUN.path)
    assert "Resuming from step 5." in capfd.readouterr().err
    assert [point.step for point in State.read(RUN.state).record.checkpoints] == [4, 8]


def test_an_engines_record_is_read_and_a_newer_one_refused():
    RUN.engine.touch()
    record = record_path(RUN.engine)
    shutil.copy("engine.json", record)
    assert EngineRecord.read(RUN.engine).source(RUN.engine) == RUN.path
    assert EngineRecord.read(RUN.engine).card == mtdetr.load(RUN.path, device="cpu").card
    record.write_text(newer(record.read_text()))
    with pytest.raises(UserError, match=NEWER):
        EngineRecord.read(RUN.engine)


def test_a_newer_run_is_refused_by_name():
    RUN.record.write_text(newer(RUN.record.read_text()))
    with pytest.raises(UserError, match=rf"run\.json has {NEWER}"):
        mtdetr.train(config=RUN.config, out=RUN.path)


def test_newer_models_are_refused_by_name():
    with safe_open(RUN.teacher, "pt") as file:
        metadata = {"mtdetr": newer(file.metadata()["mtdetr"])}
    save_file(load_file(RUN.teacher), "newer.safetensors", metadata)
    graph = onnx.load(RUN.onnx)
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, "newer.onnx")
    for name in ("newer.safetensors", "newer.onnx"):
        with pytest.raises(UserError, match=f"{name} has {NEWER}"):
            mtdetr.load(name, device="cpu")
