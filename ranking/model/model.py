"""A trained model: its items, and the parts that each method has learned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from warmstart.common.packed_strings import PackedStrings
from warmstart.ranking.core.ids import IdTable
from warmstart.ranking.core.sparse_rows import SparseRows
from warmstart.ranking.model import parts
from warmstart.ranking.model.columns import pack_columns
from warmstart.ranking.model.groups import compute_group_keys
from warmstart.ranking.model.serialisation import FlatValues, flatten_parts
from warmstart.ranking.model.series_keys import SeriesKeys
from warmstart.schemas.events import Item
from warmstart.schemas.scales import Scale
from warmstart.schemas.settings import Training
from warmstart.schemas.times import NEVER, parse_date

NOT_NEW = -NEVER


class Description(msgspec.Struct, frozen=True):
    """The settings and domains that a model was trained with."""

    training: Training
    domains: tuple[str, ...]
    default_domain: str
    scales: dict[str, Scale]  # for every domain of the model
    default_scale: Scale  # for any other
    trained_at: int
    learned_until: int = 0  # time of the newest event in the training data; live signals count later ones

    def get_scale(self, domain: str) -> Scale:
        return self.scales.get(domain, self.default_scale)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    description: Description
    items: parts.Items
    input: parts.TrainingInput
    popularity: parts.Popularity
    neighbours: SparseRows  # collaborative neighbours, best first, from which related items come
    successors: SparseRows  # the items that users interact with after each item, best first
    embeddings: parts.Embeddings
    text: parts.TextModel
    sentence_axes: parts.SentenceAxes
    features: parts.ItemFeatures
    ivf: parts.IvfClusters
    regression: parts.RegressionFit
    content_blend: parts.BlendModel  # content and popularity only, for items without a word2vec vector
    # Only `--ranker blend` trains these, and all but the first require item content.
    blend: parts.BlendModel | None = None
    cold_start: parts.ColdStart | None = None
    encoder: parts.EncoderFiles | None = None
    sentences: parts.SentenceCache | None = None
    support: parts.Support | None = None  # absent before format 3
    objective: parts.ObjectiveModel | None = None
    baskets: parts.BasketCounts | None = None

    embedding_axes: parts.EmbeddingAxes = parts.EmbeddingAxes()  # noqa: RUF009

    version: str = "0"  # its number in the model directory
    checksum: str = ""  # distinguishes models with equal version numbers, as in two directories

    @property
    def ids(self) -> IdTable:
        return self.items.ids

    @cached_property
    def popular_rows(self) -> np.ndarray:
        """All rows as int32, most liked first."""
        return np.argsort(-self.popularity.likes, kind="stable").astype(np.int32)

    def get_item(self, row: int) -> Item:
        return _decode_item(self.items.records.get_bytes(row))

    def to_flat_values(self) -> FlatValues:
        """Return the values of all parts by dotted name."""
        return flatten_parts({name: part for name, part in vars(self).items() if isinstance(part, tuple)})


_decode_item = msgspec.json.Decoder(Item).decode


def get_new_since(item: Item, arrived: int | None) -> int:
    """Return the time in milliseconds when `item` became new, or NOT_NEW.

    `arrived` is None for an item from a training file.
    """
    published = parse_date(item.published_at) if item.published_at else NOT_NEW
    return max(published, NOT_NEW if arrived is None else arrived) if item.new else NOT_NEW


def pack_items(items: Sequence[Item], domains: Sequence[str], arrived: Mapping[str, int]) -> parts.Items:
    """Return the model part for `items`. An item's row is its index in `items`."""
    domain_indices = {domain: index for index, domain in enumerate(domains)}
    expiry_times = np.array([item.get_expiry_ms() for item in items], np.int64)
    group_keys = compute_group_keys(items)
    return parts.Items(
        ids=IdTable.from_ids([item.item_id for item in items]),
        records=PackedStrings.from_list([msgspec.json.encode(item) for item in items]),
        domain=np.array([domain_indices[item.domain] for item in items], np.int16),
        revision=np.array([item.compute_revision() for item in items], np.int64),
        listed_from=np.array([item.get_eligible_from_ms() for item in items], np.int64),
        arrived=np.array([arrived.get(item.item_id, NOT_NEW) for item in items], np.int64),
        new_since=np.array([get_new_since(item, arrived.get(item.item_id)) for item in items], np.int64),
        series=SeriesKeys.from_items(items),
        columns=pack_columns(items),
        listed_until=expiry_times if (expiry_times < NEVER).any() else expiry_times[:0],
        group_keys=group_keys if group_keys.any() else group_keys[:0],
    )
