"""A fleet's keys, quotas, secrets and list of volumes: sealed in etcd, with a copy in each node's memory."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
import trio

from agentenv.actors.accounts import Accounts
from agentenv.cluster.protocol import ACCOUNTS_PER_REPLY, Account, ListAccounts, PutAccount
from agentenv.cluster.rpc import Schedulers
from agentenv.cluster.trust import Trust
from agentenv.errors import Busy
from agentenv.storage.database import Table

TRIES_MAX = 10

T = TypeVar("T")


class _SharedTable(Table[T]):
    def __init__(self, kind: type[T], write: Callable[[str, bytes], Awaitable[None]]) -> None:
        self._kind, self._write = kind, write
        self._records = {}

    async def put(self, key: str, record: T) -> None:
        await self._write(key, msgspec.json.encode(record))

    async def delete(self, key: str) -> None:
        await self._write(key, b"")

    def learn(self, key: str, content: bytes) -> None:
        if content:
            self._records[key] = msgspec.json.decode(content, type=self._kind)
        else:
            self._records.pop(key, None)


class SharedAccounts:
    def __init__(
        self, accounts: Accounts, schedulers: Schedulers, trust: Trust, announce: Callable[[], Awaitable[None]]
    ) -> None:
        self._accounts, self._schedulers, self._trust, self._announce = accounts, schedulers, trust, announce
        self._tables: dict[str, _SharedTable[Any]] = {}
        self._following = trio.Lock()
        self.revision = 0
        accounts.keep_in(self.table)

    async def follow(self) -> None:
        async with self._following:
            while changed := await self._schedulers.ask(ListAccounts(self.revision)):
                for each in changed:
                    name, _, key = each.name.partition("/")
                    if (table := self._tables.get(name)) is not None:
                        table.learn(key, each.sealed and self._trust.unseal(each.name, each.sealed))
                    self.revision = each.revision
                self._accounts.index_secrets()
                if len(changed) < ACCOUNTS_PER_REPLY - 1:  # In a full reply, one place goes to the last that we had.
                    break

    def table(self, name: str, kind: type[T]) -> Table[T]:
        async def write(key: str, content: bytes) -> None:
            sealed = content and self._trust.seal(f"{name}/{key}", content)
            for _ in range(TRIES_MAX):
                is_stored = await self._schedulers.ask(PutAccount(Account(f"{name}/{key}", sealed, self.revision)))
                await self.follow()
                if is_stored:
                    return await self._announce()
            raise Busy("other nodes keep changing this; retry")

        self._tables[name] = _SharedTable(kind, write)
        return self._tables[name]
