"""Sentence embeddings of streamed items, computed by one worker and cached in Redis for all."""

import hashlib
from collections.abc import Sequence

import numpy as np

from warmstart.ranking.features.encoder import SentenceEncoder, get_encoder_text
from warmstart.schemas.events import Item
from warmstart.store.catalogue import catalogue_store
from warmstart.store.redis.client import RedisClient

_BATCH_SIZE = 32  # items encoded between writes, so that a worker crash loses little work


def embed_items(client: RedisClient, encoder: SentenceEncoder, items: Sequence[Item]) -> np.ndarray:
    """Return float16 embeddings of shape (items, dimensions), encoding only the items not in the cache.

    A cached value starts with an 8-byte hash of the encoder's name and the item's text.
    """
    if not items:
        return encoder(items)
    text_hashes = [
        hashlib.blake2b(f"{encoder.name} {get_encoder_text(item)}".encode(), digest_size=8).digest() for item in items
    ]
    values = [value or b"" for value in catalogue_store.read_vectors(client, [item.item_id for item in items])]
    missing_indices = [
        index
        for index, (text_hash, value) in enumerate(zip(text_hashes, values, strict=True))
        if not value.startswith(text_hash)
    ]
    for start in range(0, len(missing_indices), _BATCH_SIZE):
        batch_indices = missing_indices[start : start + _BATCH_SIZE]
        for index, vector in zip(batch_indices, encoder([items[index] for index in batch_indices]), strict=True):
            values[index] = text_hashes[index] + vector.astype("<f2").tobytes()
        catalogue_store.write_vectors(client, {items[index].item_id: values[index] for index in batch_indices})
    return np.frombuffer(bytearray().join(value[8:] for value in values), "<f2").reshape(len(items), -1)
