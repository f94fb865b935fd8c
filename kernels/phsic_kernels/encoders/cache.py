"""Embeddings on disk, keyed by content, in one SQLite file that processes can share."""

import sqlite3
from collections.abc import Callable
from pathlib import Path

import xxhash

from phsic_kernels.checks import warn

_KEYS_PER_QUERY = 500
_TEMPORARY_BYTES = 8 * 2**30
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


class EmbeddingCache:
    """Bytes by key. With no folder, a temporary file that vanishes with the process.

    Each value carries a checksum, so damage reads as a miss. The caller serialises threads.
    """

    def __init__(self, folder: Path | None) -> None:
        self._path = None if folder is None else folder / "embeddings.sqlite"
        self._connection: sqlite3.Connection | None = None
        self._written = 0

    def get(self, keys: list[bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}

        def read(connection: sqlite3.Connection) -> None:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                part = keys[start : start + _KEYS_PER_QUERY]
                marks = ",".join("?" * len(part))
                query = f"SELECT key, checksum, value FROM embeddings WHERE key IN ({marks})"
                for key, checksum, value in connection.execute(query, part):
                    if isinstance(value, bytes) and checksum == _checksum(key, value):
                        found[key] = value

        self._run(read)
        return found

    def put(self, values: dict[bytes, bytes]) -> None:
        self._written += sum(map(len, values.values()))
        if self._path is None and self._written > _TEMPORARY_BYTES:
            warn(
                "8 GB of embeddings were held in a temporary file, which now starts afresh, so "
                "some texts may be encoded again: name a cache folder to keep them all"
            )
            self._close()
            self._written = 0
        rows = [(key, _checksum(key, value), value) for key, value in values.items()]
        self._run(lambda db: db.executemany("REPLACE INTO embeddings VALUES (?, ?, ?)", rows))

    def _run(self, work: Callable[[sqlite3.Connection], object]) -> None:
        """A cache only saves time, so a fault in it never stops the work."""
        try:
            self._connection = self._connection or self._connect()
            with self._connection:
                work(self._connection)
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            self._close()
            reason = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
            if self._path and not isinstance(error, OSError) and reason.startswith(_DAMAGED):
                warn(f"the cache {self._path} is damaged: rebuilding it")
                for suffix in ("", "-journal"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            else:
                where = self._path or "in the temporary folder"
                warn(f"cannot use the cache {where}: {error}")

    def _connect(self) -> sqlite3.Connection:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self._path or "", timeout=120, check_same_thread=False)
        connection.text_factory = bytes
        columns = "key BLOB PRIMARY KEY, checksum BLOB, value BLOB"
        connection.execute(f"CREATE TABLE IF NOT EXISTS embeddings ({columns})")
        return connection

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _checksum(key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(key))
