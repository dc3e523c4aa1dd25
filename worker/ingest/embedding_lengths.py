"""Enforces one embedding length per domain on a batch of item events."""

import numpy as np

from warmstart.ranking.model.catalogue import Catalogue
from warmstart.schemas.decoding import ItemUpdate
from warmstart.schemas.embeddings import get_embedding_length
from warmstart.schemas.events import Item


def can_add_embedding(update: ItemUpdate) -> bool:
    """Return whether `update` sets an embedding, or may move one to another domain."""
    if update.patch:
        return bool(update.patch.fields.get("embedding") or update.patch.fields.get("domain"))
    return bool(update.item and update.item.embedding)


class EmbeddingLengths:
    """A domain's length is that of the model, or else that of the streamed items that have an embedding."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._lengths: dict[str, int] = {}
        self.has_new_length = False
        """Whether this batch has given a domain its first embedding."""

    def check_item(self, item: Item) -> str | None:
        """Return why the embedding of `item` does not fit its domain, or None. The first one sets the length."""
        length = get_embedding_length(item.embedding)
        if item.domain not in self._lengths:
            known_length = self.get_trained_length(item.domain) or self._get_streamed_length(item.domain)
            self._lengths[item.domain] = known_length or length
            self.has_new_length |= not known_length
        if length == self._lengths[item.domain]:
            return None
        return f"embedding has {length} values, but those of domain {item.domain!r} have {self._lengths[item.domain]}"

    def get_trained_length(self, domain: str) -> int:
        model = self._catalogue.model
        lengths = dict(zip(model.description.domains, model.embedding_axes.lengths.tolist(), strict=False))
        return lengths.get(domain, 0)

    def _get_streamed_length(self, domain: str) -> int:
        """Return the most common length among the streamed items of `domain`, or 0."""
        catalogue = self._catalogue
        if domain not in catalogue.domains:
            return 0
        lengths = catalogue.embedding_lengths[catalogue.domain == catalogue.domains.index(domain)]
        return int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
