"""Connects FiftyOne to a MongoDB, which it starts if need be."""

import hashlib
import os
import shutil
from pathlib import Path

import fiftyone as fo
import psutil
from fiftyone import constants
from fiftyone.core.odm import get_db_conn
from fiftyone.core.service import DatabaseService, ServiceExecutableNotFound, ServiceListenTimeout
from fiftyone.service.util import find_processes_by_args
from filelock import FileLock
from pymongo.errors import PyMongoError

from mtdetr.errors import UserError

SERVICE_FLAG = "--51-service"


def connect() -> None:
    """A database that this starts is shared with other processes, and stops when the last of them ends."""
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
    try:
        DatabaseService.find_mongod()
    except ServiceExecutableNotFound:
        mongod = shutil.which("mongod")
        if mongod is None:
            raise UserError(
                "Review needs MongoDB, and there is no mongod on PATH. Set FIFTYONE_DATABASE_URI, or get one:\n"
                "micromamba create -y -p ~/mongodb -c conda-forge mongodb=8.0 && export PATH=$PATH:~/mongodb/bin"
            ) from None
        constants.FIFTYONE_DB_BIN_DIR = str(Path(mongod).absolute().parent)


def _service_name(folder: str) -> str:
    """FiftyOne joins any running database of the same name, even one in another folder, where edits would be lost."""
    for process in find_processes_by_args(["--dbpath", folder]):
        arguments = process.cmdline()
        if SERVICE_FLAG in arguments:
            return arguments[arguments.index(SERVICE_FLAG) + 1]
    if any(find_processes_by_args([SERVICE_FLAG, "db"])):
        return f"db-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]}"
    return "db"
