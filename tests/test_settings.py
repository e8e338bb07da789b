from pathlib import Path

import pytest

from mtdetr.errors import UserError
from mtdetr.settings import build_config, keys_of, parse_assignments, read_settings


def configured(*assignments):
    return build_config({"preset": "small"}, parse_assignments(assignments))


def test_assignments_change_one_key_and_keep_the_presets_others():
    config = configured("model.queries=7", "optimizer.learning_rate=1e-3", "time=1h30m", "views.strong.blur=0")
    assert (config.model.queries, config.optimizer.learning_rate, config.time) == (7, 0.001, 5400)
    assert config.model.two_stage and config.views.strong.zoom == configured().views.strong.zoom


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("model.querys=3", "Did you mean model.queries"),
        ("img.size=3", "no setting img.size. Did you mean image.size"),
        ("batch_size=2", "Did you mean schedule.supervised_batch or"),
        ("lr=0.1", "Did you mean optimizer.learning_rate"),
        ("image=336", "Did you mean image.size"),
        ("out=there", "docs/configuration.md lists them"),
        ("steps=-1", "steps: Input should be greater than 0"),
        ("time=soon", "not a duration"),
        ("model.refine_boxes=false", "two_stage needs refine_boxes"),
        ("preset=huge", "no preset"),
        ("seed", "has no value"),
    ],
)
def test_mistakes_name_the_setting(assignment, message):
    with pytest.raises(UserError, match=message):
        configured(assignment)


def test_paths_in_a_file_start_at_its_folder(tmp_path):
    (tmp_path / "a.yaml").write_text("data: labels\r\nunlabeled: [one]\r\ninit: owner/name\r\n", encoding="utf-8-sig")
    expected = {"data": str(tmp_path / "labels"), "unlabeled": [str(tmp_path / "one")], "init": "owner/name"}
    assert read_settings(tmp_path / "a.yaml") == expected


def test_the_paper_preset_is_the_papers():
    config = build_config({"preset": "paper"})
    assert (config.model.encoder_layers, config.model.decoder_layers, config.model.queries) == (6, 6, 300)
    assert (config.loss.classes, config.loss.l1, config.loss.giou, config.loss.unlabeled) == (2, 5, 2, 4)
    assert (config.teacher.nms, config.teacher.threshold, config.teacher.temperature) == (None, None, 1)


def test_the_manual_names_every_setting():
    manual = (Path(__file__).parents[1] / "docs" / "configuration.md").read_text(encoding="utf-8")
    keys = {key.replace("views.strong.", "views.labelled.").removeprefix("views.labelled.") for key in keys_of()}
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nmodel:\n  querys: 3", r"no setting model.querys in .*a.yaml. Did you mean model.queries\?"),
        (b'seed: 1\nunlabeled: "C:\\Users\\me"', "in line 2: .* single quotes"),
        (b"image:\n\tsize: 3", "not valid YAML in line 2"),
        ("data: caf\xe9s".encode("cp1252"), "Save it as UTF-8"),
        (b"train: images/train\nnames: [cat]", "Give it as DATA"),
    ],
)
def test_mistakes_in_a_file_name_the_file(tmp_path, content, message):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_settings(tmp_path / "a.yaml")


def test_folders_may_be_named_by_a_year_or_a_date(tmp_path):
    (tmp_path / "a.yaml").write_text("data: 2024\nunlabeled: [2024-05-01]", encoding="utf-16")
    expected = {"data": str(tmp_path / "2024"), "unlabeled": [str(tmp_path / "2024-05-01")]}
    assert read_settings(tmp_path / "a.yaml") == expected


@pytest.mark.parametrize("text", ["90m", "1.5h", "90min", "1 hour 30 minutes", "5400 secs"])
def test_a_duration_as_people_type_it(text):
    assert configured(f"time={text}").time == 5400
