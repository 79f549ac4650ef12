"""The node's SQLite file: tables of records by id, each held in memory too, so that reading never waits."""

import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import trio

from agentenv import files, full_disk
from agentenv.errors import AgentEnvError, Damaged

VERSION = 2  # As 1, but a sandbox may be parked, which an earlier release would take for lost.
RESERVE_BYTES = 32 << 20
RESERVE_STEP_BYTES = 256 << 10  # Little at a time, since running guests take whatever is free.
T = TypeVar("T")

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)


class Database:
    def __init__(self, connection: sqlite3.Connection, reserve: Path) -> None:
        self._connection, self._reserve = connection, reserve
        self._one_writer = trio.CapacityLimiter(1)

    def rows(self, table: str) -> list[tuple[str, bytes]]:
        self._connection.execute(f"CREATE TABLE IF NOT EXISTS {table} (id TEXT PRIMARY KEY, record BLOB NOT NULL)")
        return self._connection.execute(f"SELECT id, record FROM {table} ORDER BY rowid").fetchall()

    async def commit(self, statement: str, *parameters: object) -> None:
        """Durable once it returns. It cannot be cancelled, so the caller always learns the outcome."""
        with trio.CancelScope(shield=True):
            try:
                await trio.to_thread.run_sync(self._execute, statement, parameters, limiter=self._one_writer)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode in _NO_ROOM:
                    raise full_disk.refusal() from error
                raise AgentEnvError(f"the server cannot write its records: {error}") from error

    async def refill_reserve(self) -> None:
        """Keep space back for commits, so that a sandbox can be killed when the disk is full."""

        def refill() -> None:
            with suppress(OSError), files.opened(self._reserve, os.O_CREAT | os.O_WRONLY) as fd:
                if free_bytes(self._reserve) > 2 * RESERVE_BYTES:
                    os.posix_fallocate(fd, 0, RESERVE_BYTES)

        await trio.to_thread.run_sync(refill, limiter=self._one_writer)

    def _spend_reserve(self) -> bool:
        """Free a little of it, if any is left."""
        if size := self._reserve.stat().st_size if self._reserve.exists() else 0:
            os.truncate(self._reserve, max(0, size - RESERVE_STEP_BYTES))
        return size > 0

    def _execute(self, statement: str, parameters: tuple[object, ...]) -> None:
        while True:
            try:
                self._connection.execute(statement, parameters)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _NO_ROOM or not self._spend_reserve():
                    raise


def free_bytes(path: Path) -> int:
    disk = os.statvfs(path)
    return disk.f_bavail * disk.f_frsize


class Table(Mapping[str, T], Generic[T]):
    """Shows only what is durable, oldest id first. Each record has one writer: the actor that owns it."""

    def __init__(self, database: Database, name: str, kind: type[T]) -> None:
        self._database, self._name = database, name
        decode = msgspec.json.Decoder(kind).decode
        try:
            self._records = {key: decode(record) for key, record in database.rows(name)}
        except msgspec.DecodeError as error:
            raise Damaged(f"a record in the table {name} is damaged: {error}") from None

    def __getitem__(self, key: str) -> T:
        return self._records[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def all(self) -> list[T]:
        return list(self._records.values())

    async def put(self, key: str, record: T) -> None:
        upsert = f"INSERT INTO {self._name} VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET record = excluded.record"
        await self._database.commit(upsert, key, msgspec.json.encode(record))
        self._records[key] = record

    async def delete(self, key: str) -> None:
        await self._database.commit(f"DELETE FROM {self._name} WHERE id = ?", key)
        self._records.pop(key, None)


@contextmanager
def open_database(path: Path, *, may_create: bool) -> Iterator[Database]:
    path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version == 0 and not may_create:
                # With no records everything would look like garbage, and be swept away.
                raise Damaged(f"{path} is missing or empty, but there are layers beside it; restore it, or move them")
            if version > VERSION:
                raise Damaged(f"{path} has format {version}, from a newer release; this one reads up to {VERSION}")
            for pragma in (
                "journal_mode = WAL",
                "synchronous = FULL",
                "secure_delete = ON",
                f"user_version = {VERSION}",
            ):
                connection.execute(f"PRAGMA {pragma}")
            yield Database(connection, path.with_suffix(".reserve"))
    except sqlite3.DatabaseError as error:
        raise Damaged(f"cannot use {path}: {error}") from None
