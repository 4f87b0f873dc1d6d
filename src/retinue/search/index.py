"""Finding entries that fit a request: by words with SQLite's FTS5, and optionally by meaning."""

import re
import sqlite3
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

from retinue.search.stop_words import STOP_WORDS

WEIGHTS = (8, 5, 2, 1)
"""The weight of a word in each field of a `Document`."""
SHARE_OF_WORDS = 0.3
"""What the best match by words adds to a similarity of meaning, which is at most 1."""
MAX_TERMS = 64
_MARKUP = re.compile(r"[#*`|>_-]+")
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]{2,}")


class Document(NamedTuple):
    """The searchable text of one skill, agent or tool."""

    name: str
    description: str
    headings: str
    opening: str


class Index:
    """An in-memory search index of documents, by words and optionally by meaning."""

    def __init__(self, documents: Iterable[Document], semantic: bool = False) -> None:
        self._documents = list(documents)
        self._semantic = semantic
        self._lock = threading.Lock()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute(
            "CREATE VIRTUAL TABLE skills USING fts5(name, description, headings, opening, "
            "content='', tokenize='porter unicode61 remove_diacritics 2')"
        )
        self._db.executemany(
            "INSERT INTO skills (rowid, name, description, headings, opening) VALUES (?,?,?,?,?)",
            ((n, *map(_spaced, document)) for n, document in enumerate(self._documents)),
        )

    def __del__(self) -> None:
        self._db.close()

    def search(self, query: str, count: int) -> list[str]:
        if self._semantic and self._documents and query.strip():
            best = self._by_both(query, count)
        else:
            best = [number for number, _ in self._by_words(query, count)]
        return [self._documents[number].name for number in best]

    def _by_both(self, query: str, count: int) -> list[int]:
        from retinue.search.semantic import embed

        scores = self._vectors @ embed([query])[0]
        matches = self._by_words(query, 100)
        for number, score in matches:
            scores[number] += SHARE_OF_WORDS * score / matches[0][1]
        return [int(number) for number in (-scores).argsort()[:count]]

    @cached_property
    def _vectors(self) -> Any:
        """For each skill, the mean of the vectors of its description and its first two passages."""
        from retinue.search.semantic import embed_cached

        texts = [
            f"{name.replace('-', ' ')}: {text}"
            for name, description, _, opening in self._documents
            for text in (description, _plain(opening[:900]), _plain(opening[900:1800]))
        ]
        return embed_cached(texts).reshape(len(self._documents), 3, -1).mean(axis=1)

    def _by_words(self, query: str, count: int) -> list[tuple[int, float]]:
        words = dict.fromkeys(re.findall(r"[^\W_]+", _spaced(query.lower())))
        terms = ([word for word in words if word not in STOP_WORDS] or list(words))[:MAX_TERMS]
        if not terms:
            return []
        with self._lock:
            return self._db.execute(
                f"SELECT rowid, -bm25(skills, {', '.join(map(str, WEIGHTS))}) AS score FROM skills "
                "WHERE skills MATCH ? ORDER BY score DESC LIMIT ?",
                (" OR ".join(f'"{term}"' for term in terms), count),
            ).fetchall()


def _plain(markdown: str) -> str:
    return " ".join(_MARKUP.sub(" ", markdown).split())


def _spaced(text: str) -> str:
    """Split Chinese, Japanese and Korean into pairs of characters, as which they are indexed."""
    if text.isascii():
        return text
    return _UNSPACED.sub(
        lambda run: "".join(f" {run[0][n : n + 2]} " for n in range(len(run[0]) - 1)), text
    )
