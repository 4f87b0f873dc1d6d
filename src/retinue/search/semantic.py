"""Search by meaning, with a small ONNX model. Each text's vector is cached on disk."""

import logging
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache
from hashlib import blake2b
from typing import Any

import platformdirs

from retinue.errors import ConfigError, needs
from retinue.models.hub import download

with needs("semantic"):
    import numpy as np
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

log = logging.getLogger("retinue")

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH, MAX_TOKENS = 32, 128


def _download(file: str) -> str:
    with suppress(OSError):
        return hf_hub_download(MODEL, file, local_files_only=True)
    try:
        return str(download(MODEL, [file]) / file)
    except Exception as error:
        raise ConfigError(
            f"{MODEL} cannot be downloaded ({type(error).__name__}). Check the network, or turn "
            "semantic search off."
        ) from None


@cache
def _encoder() -> tuple[Any, Any]:
    tokenizer = Tokenizer.from_file(_download("tokenizer.json")).compile()
    return tokenizer, onnxruntime.InferenceSession(_download("onnx/model.onnx"))


def embed(texts: Sequence[str]) -> Any:
    """Return a unit vector for each text: the mean over its tokens."""
    tokenizer, model = _encoder()
    encoded = tokenizer.encode_batch(
        list(texts), padding=Padding(), truncation=Truncation(MAX_TOKENS)
    )
    ids = np.array([one.ids for one in encoded], np.int64)
    mask = np.array([one.attention_mask for one in encoded], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    vectors = (model.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def embed_cached(texts: Sequence[str]) -> Any:
    folder = platformdirs.user_cache_dir("retinue", ensure_exists=True)
    keys = [blake2b(f"{MODEL}\0{text}".encode(), digest_size=16).digest() for text in texts]
    with closing(sqlite3.connect(os.path.join(folder, "vectors.sqlite"), timeout=30)) as db:
        db.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
        query = "SELECT vector FROM vectors WHERE key = ?"
        known = {key: row[0] for key in keys if (row := db.execute(query, (key,)).fetchone())}
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
        if len(missing) > 500:
            log.warning("Indexing the skills for semantic search. This happens once.")
        pending = sorted(missing, key=lambda key: len(missing[key]))  # Alike lengths pad least.
        for start in range(0, len(pending), BATCH):
            batch = pending[start : start + BATCH]
            vectors = embed([missing[key] for key in batch])
            rows = dict(zip(batch, map(np.ndarray.tobytes, vectors), strict=True))
            with db:
                db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows.items())
            known |= rows
    return np.frombuffer(b"".join(known[key] for key in keys), np.float32).reshape(len(keys), -1)
