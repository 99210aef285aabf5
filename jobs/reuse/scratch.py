"""Temporary databases, which keep memory flat however many lines a job has."""

import sqlite3
import weakref


class Scratch:
    """A database in memory up to `cache_mb`, and then in a file that leaves nothing behind."""

    def __init__(self, schema: str, cache_mb: int = 2) -> None:
        self.db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self.db.close)
        settings = f"PRAGMA journal_mode = MEMORY; PRAGMA cache_size = -{cache_mb << 10};"
        self.db.executescript(settings + schema)


class Texts(Scratch):
    """Texts by key. If the disk fails it forgets them all, since they can be computed again."""

    def __init__(self) -> None:
        super().__init__("CREATE TABLE texts (key PRIMARY KEY, tag INTEGER, text BLOB)")
        self.size = 0
        self._has_failed = False

    def put(self, key: bytes | int, tag: int, text: bytes) -> None:
        self._first("INSERT OR REPLACE INTO texts VALUES (?, ?, ?)", key, tag, text)
        self.size += len(text)

    def tag(self, key: bytes | int) -> int | None:
        found = self._first("SELECT tag FROM texts WHERE key = ?", key)
        return found if isinstance(found, int) else None

    def text(self, key: bytes | int) -> bytes | None:
        found = self._first("SELECT text FROM texts WHERE key = ?", key)
        return found if isinstance(found, bytes) else None

    def _first(self, statement: str, *values: object) -> object:
        try:
            rows = [] if self._has_failed else self.db.execute(statement, values).fetchall()
        except sqlite3.DatabaseError:
            rows, self._has_failed = [], True
        return rows[0][0] if rows else None
