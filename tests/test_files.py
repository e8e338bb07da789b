import errno
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from mtdetr.errors import UserError
from mtdetr.files import replacing, sole_writer


def test_writers_of_one_file_take_turns_and_leave_only_that_file(tmp_path):
    (tmp_path / ".a.partial").write_text("left by a kill")

    def write(letter):
        with replacing(tmp_path / "a") as partial, partial.open("a") as file:
            for _ in range(5):
                print(letter, end="", file=file, flush=True)
                time.sleep(0.002)
        return (tmp_path / "a").read_text()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write, "abcdefgh")) <= {letter * 5 for letter in "abcdefgh"}
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a") as partial:
        partial.write_text("half")
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_failed_write_names_the_file_that_was_asked_for(tmp_path):
    (tmp_path / ".a.partial.lock").mkdir()
    with pytest.raises(OSError) as failure, replacing(tmp_path / "a"):
        pass
    assert failure.value.filename == str(tmp_path / "a")


def test_a_folder_has_one_writer_at_a_time_though_its_lock_comes_and_goes(tmp_path):
    inside, most = [], []

    def enter(number):
        with suppress(UserError), sole_writer(tmp_path):
            inside.append(number)
            time.sleep(0.001)
            most.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(enter, range(200)))
    assert set(most) == {1} and len(most) < 200
    assert not list(tmp_path.iterdir())


def test_only_a_failure_to_write_in_the_folder_is_blamed_on_it(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Can't write to"), sole_writer(tmp_path / "file" / "out"):
        pass
    with pytest.raises(UserError, match="No space"), sole_writer(tmp_path / "out"):
        raise OSError(errno.ENOSPC, "No space")
    with pytest.raises(FileNotFoundError), sole_writer(tmp_path / "out"):
        (tmp_path / "missing").read_bytes()
