"""Connects FiftyOne to a MongoDB, which it starts if need be. FiftyOne is optional and slow, so it is imported late."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from mtdetr.console import working
from mtdetr.errors import UserError

if TYPE_CHECKING:
    import fiftyone as fo
    from bson import ObjectId
    from pymongo.collection import Collection

DATASET_PREFIX = "fiftyone:"
"""Before a dataset's name, where a path could stand."""
SERVICE_FLAG = "--51-service"
MONGODB_COMMAND = "micromamba create -y -p ~/mongodb -c conda-forge mongodb=8.0 && export PATH=$PATH:~/mongodb/bin"

Document = dict[str, Any]
"""As MongoDB holds it."""


def require_fiftyone() -> None:
    if find_spec("fiftyone") is None:
        raise UserError('This needs FiftyOne. In the mtdetr folder, run: pip install ".[review]"')
    os.environ["FIFTYONE_DO_NOT_TRACK"] = "true"


def may_exist() -> bool:
    """False if FiftyOne can't have stored anything yet. Asking FiftyOne itself takes seconds, and makes a database."""
    home = Path.home() / ".fiftyone"
    folder = Path(os.environ.get("FIFTYONE_DATABASE_DIR") or home / "var" / "lib" / "mongo").expanduser()
    elsewhere = any(map(os.environ.get, ("FIFTYONE_DATABASE_URI", "FIFTYONE_CONFIG_PATH")))
    signs = elsewhere or (home / "config.json").exists() or (folder / "WiredTiger").exists()
    return signs and find_spec("fiftyone") is not None


@contextmanager
def connected() -> Iterator[None]:
    """Sends FiftyOne's chatter to stderr. Its logger and the processes that it starts keep to that after the block."""
    require_fiftyone()
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            with working("Starting FiftyOne"):
                connect()
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def connect() -> None:
    """A database that this starts is shared with other processes, and stops when the last of them ends."""
    import fiftyone as fo
    import psutil
    from fiftyone.core.odm import get_db_conn
    from fiftyone.core.service import DatabaseService, ServiceListenTimeout
    from pymongo.errors import PyMongoError

    if fo.config.database_uri:
        try:
            get_db_conn()
        except (ConnectionError, PyMongoError, RuntimeError, ValueError) as error:
            # The address is left out, since it may hold a password.
            raise UserError(
                f"Can't use the MongoDB that FIFTYONE_DATABASE_URI names ({type(error).__name__}). "
                "Start it, correct the address, or unset the variable."
            ) from None
        return
    _find_mongod()
    folder = Path(fo.config.database_dir)
    folder.mkdir(parents=True, exist_ok=True)
    # Of two commands that start at once, the second must find the first one's database and not start its own.
    with FileLock(folder / "mtdetr-start.lock"):
        DatabaseService.service_name = _service_name(fo.config.database_dir)
        try:
            get_db_conn()
        except (ServiceListenTimeout, psutil.Error):
            raise UserError(f"MongoDB did not start. The reason is in {folder / 'log' / 'mongo.log'}.") from None


def _find_mongod() -> None:
    from fiftyone import constants
    from fiftyone.core.service import DatabaseService, ServiceExecutableNotFound

    try:
        DatabaseService.find_mongod()
    except ServiceExecutableNotFound:
        mongod = shutil.which("mongod")
        if mongod is None:
            raise UserError(
                "FiftyOne needs MongoDB, and there is no mongod on PATH. Set FIFTYONE_DATABASE_URI, or get one "
                f"(conda takes the same words):\n{MONGODB_COMMAND}"
            ) from None
        constants.FIFTYONE_DB_BIN_DIR = str(Path(mongod).absolute().parent)


def _service_name(folder: str) -> str:
    """FiftyOne joins any running database of the same name, even one in another folder, where edits would be lost."""
    from fiftyone.service.util import find_processes_by_args

    for process in find_processes_by_args(["--dbpath", folder]):
        arguments = process.cmdline()
        if SERVICE_FLAG in arguments:
            return arguments[arguments.index(SERVICE_FLAG) + 1]
    if any(find_processes_by_args([SERVICE_FLAG, "db"])):
        return f"db-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
    return "db"


def samples_of(dataset: "fo.Dataset") -> "Collection[Document]":
    """FiftyOne has no public way to write a sample on a condition, or to read one without building its objects."""
    return dataset._sample_collection


def id_of(dataset: "fo.Dataset") -> "ObjectId":
    return dataset._doc.id
