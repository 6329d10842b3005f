"""Where the daemon can read a table back from: the user's lake, or a small one of its own in the state folder."""

import datetime as dt
import hashlib
import json
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gateway.config import LakeSettings
from gateway.sinks.lake import LakeSink
from lake import KeyedTable, Lake
from lake.definition import TableDefinition

_OWN_COMMIT_EVERY_S = 30.0  # whoever reads the working copy asks for the rest first


class WorkingCopy(LakeSink):
    """Putting a derived row right takes the ticks that made it, and the row as it was sent.

    So those of these tables that the user's lake does not take, if there is one, are kept here for a few days.
    """

    is_users = False
    keeps_ledgers = False

    def __init__(self, folder: Path) -> None:
        self._tables: set[str] = set()
        super().__init__("working copy", Lake(folder), _OWN_COMMIT_EVERY_S, self._tables.__contains__)

    def keep(self, table: str) -> None:
        self._tables.add(table)
        self.keeps_ledgers = True

    def keyed_table(self, definition: TableDefinition) -> KeyedTable:
        """Streams allow a table's settings to change under the same name, and a lake does not."""
        digest = hashlib.blake2b(json.dumps(definition.identity, sort_keys=True).encode(), digest_size=4).hexdigest()
        return self.lake.keyed_table(replace(definition, name=f"{definition.name}-{digest}"))

    def forget_dates(self, before: dt.date) -> None:
        for definition in self.lake.definitions():
            table = self.lake.table(definition.name)
            for date in (date for date in table.dates() if date < before):
                table.drop_date(date)
                shutil.rmtree(Path(table.uri, f"date={date}"), ignore_errors=True)  # nobody will want it restored


class Lakes:
    def __init__(self, settings: LakeSettings | None, state_dir: Path) -> None:
        self.users = users_lake(settings) if settings else None
        self.own = WorkingCopy(state_dir / "lake")
        self.all: list[LakeSink] = [self.users, self.own] if self.users else [self.own]

    def require(self, tables: Iterable[str]) -> None:
        """From here on, each of these tables is kept by one lake or the other."""
        for table in tables:
            if self.keeping(table) is None:
                self.own.keep(table)

    def keeping(self, table: str) -> LakeSink | None:
        return next((sink for sink in self.all if sink.accepts(table)), None)


def users_lake(settings: LakeSettings) -> LakeSink:
    return LakeSink("lake", Lake(settings.uri, settings.storage_options), settings.commit_every_s, settings.takes)
