"""A synthetic site: three domains of items with topics and text, and users who prefer a few topics."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import polars as pl
from onnx import helper, numpy_helper

DOMAINS = ("books", "films", "lectures")
REGIONS = ("uk", "de", "fr", "us")
_ITEMS_PER_TOPIC = 300
_VOCABULARY_SIZE = 30_000
_DIMENSIONS = 384


@dataclass(frozen=True)
class SyntheticSite:
    item_count: int
    user_count: int
    seed: int = 0

    @property
    def topic_count(self) -> int:
        return max(self.item_count // _ITEMS_PER_TOPIC, 1)

    def generate_items(self, start: int, count: int, text: bool = True, domain: str | None = None) -> pl.DataFrame:
        """Return `count` items numbered from `start`. Those beyond `item_count` are for streaming."""
        rng = np.random.default_rng([self.seed, 1, start])
        numbers = np.arange(start, start + count)
        topics = numbers % self.topic_count
        domains = np.array(DOMAINS)[numbers // self.topic_count % 3] if domain is None else [domain] * count
        frame = pl.DataFrame({"item_id": _format_ids("item-", numbers), "domain": domains})
        if not text:
            return frame

        def generate_labels(prefix: str, labels_per_item: int, topic_size: int, vocabulary_size: int) -> pl.Expr:
            """Draw half from the topic's `topic_size` labels, and half log-uniformly from all `vocabulary_size`."""
            topical = topics[:, None] * topic_size + rng.integers(topic_size, size=(count, labels_per_item))
            general = (vocabulary_size ** rng.random((count, labels_per_item))).astype(int)
            chosen = np.where(rng.random((count, labels_per_item)) < 0.5, topical % vocabulary_size, general)
            return pl.concat_list([pl.lit(_format_ids(prefix, column)) for column in chosen.T])

        return frame.with_columns(
            title=generate_labels("w", 6, 40, _VOCABULARY_SIZE).list.join(" "),
            description=generate_labels("w", 40, 40, _VOCABULARY_SIZE).list.join(" "),
            authors=generate_labels("author-", 2, 30, self.item_count // 5),
            categories=generate_labels("category-", 2, 1, 500),
            language=pl.lit("en"),
        )

    def generate_attributes(self, count: int, iteration: int = 0) -> pl.Series:
        """Return `count` items' attributes: half cost up to 50, a tenth are out of stock, and all have two regions."""
        rng = np.random.default_rng([self.seed, 6, iteration])
        first_region = rng.integers(len(REGIONS), size=count)
        regions = np.array(REGIONS)[np.column_stack([first_region, (first_region + 1) % len(REGIONS)])]
        columns = {"price": rng.uniform(1, 100, count).round(2), "stock": rng.integers(10, size=count)}
        return pl.DataFrame(columns | {"regions": regions.tolist()}).to_struct("attributes")

    def generate_ratings(self) -> pl.DataFrame:
        """Return about 20 ratings per user, with a long-tailed distribution."""
        lengths = np.random.default_rng([self.seed, 2]).lognormal(2.55, 1, self.user_count).clip(1, 3000).astype(int)
        return self._sample_ratings(np.repeat(np.arange(self.user_count), lengths), 0)

    def generate_rating_records(self, iteration: int, count: int | None = None) -> list[tuple[str, bytes]]:
        """Return Kafka (key, value) pairs in random order: one new rating per user, or `count` in total."""
        users = np.resize(
            np.random.default_rng([self.seed, 3, iteration]).permutation(self.user_count), count or self.user_count
        )
        rows = self._sample_ratings(users, iteration + 1).drop("timestamp").iter_rows(named=True)
        return [(row["user_id"], json.dumps(row).encode()) for row in rows]

    def generate_impression_records(self, iteration: int, size: int = 20) -> list[tuple[str, bytes]]:
        """Return Kafka (key, value) pairs in random order: one impression of `size` items per user."""
        users = np.random.default_rng([self.seed, 6, iteration]).permutation(self.user_count)
        lists = self._sample_ratings(users.repeat(size), iteration + 1)["item_id"].reshape((-1, size)).to_list()
        events = (
            {"op": "impression", "user_id": f"user-{user}", "items": items, "list": "home"}
            for user, items in zip(users, lists, strict=True)
        )
        return [(str(event["user_id"]), json.dumps(event).encode()) for event in events]

    def write_files(self, directory: Path, text: bool, attributes: bool = False) -> list[str]:
        """Write the items, ratings and encoder to `directory`, and return the matching `train` options."""
        directory.mkdir(parents=True, exist_ok=True)
        columns = [self.generate_attributes(self.item_count)] if attributes else []
        self.generate_items(0, self.item_count, text).with_columns(columns).write_ndjson(directory / "items.jsonl")
        self.generate_ratings().write_csv(directory / "ratings.csv")
        options = ["--items", directory / "items.jsonl", "--ratings", directory / "ratings.csv"]
        return [str(option) for option in (*options, "--encoder", write_stub_encoder(directory / "encoder"))]

    def _sample_ratings(self, users: np.ndarray, iteration: int) -> pl.DataFrame:
        preferred_topics = (
            self.topic_count * np.random.default_rng([self.seed, 4]).random((self.user_count, 4)) ** 1.5
        ).astype(int)
        rng = np.random.default_rng([self.seed, 5, iteration])
        count = len(users)
        random_topics = (self.topic_count * rng.random(count) ** 2).astype(int)
        topics = np.where(rng.random(count) < 0.75, preferred_topics[users, rng.integers(4, size=count)], random_topics)
        ranks = (self.item_count // self.topic_count * rng.random(count) ** 2.5).astype(int)
        columns = {
            "user_id": _format_ids("user-", users),
            "item_id": _format_ids("item-", ranks * self.topic_count + topics),
        }
        stars = rng.choice([1, 3, 4, 5], count, p=[0.05, 0.15, 0.35, 0.45])
        return pl.DataFrame(columns | {"rating": stars, "timestamp": rng.integers(1_650_000_000, 1_750_000_000, count)})


def write_stub_encoder(directory: Path) -> Path:
    """Write an encoder that averages random word vectors to `directory`, and return that path.

    Ranking costs the same as with a real encoder, but encoding is almost free. The `encoder` scenario times
    the real one.
    """
    directory.mkdir(exist_ok=True)
    table = np.random.default_rng(0).integers(-100, 100, (_VOCABULARY_SIZE + 1, _DIMENSIONS), np.int8)
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        helper.make_node("Cast", ["rows"], ["states"], to=onnx.TensorProto.FLOAT),
    ]
    ids = helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, [1, None])
    states = helper.make_tensor_value_info("states", onnx.TensorProto.FLOAT, [1, None, _DIMENSIONS])
    graph = helper.make_graph(nodes, "words", [ids], [states], [numpy_helper.from_array(table, "table")])
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), directory / "model.onnx"
    )
    words = {
        "type": "WordLevel",
        "unk_token": "?",
        "vocab": {f"w{n}": n for n in range(_VOCABULARY_SIZE)} | {"?": _VOCABULARY_SIZE},
    }
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return directory


def _format_ids(prefix: str, numbers: np.ndarray) -> pl.Series:
    return prefix + pl.Series(numbers).cast(pl.String)
