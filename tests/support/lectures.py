"""Generates lectures with every item field set, and a tiny sentence encoder."""

import json
from functools import cache

import numpy as np
from safetensors.numpy import save_file

from tests.support.models import NOW, make_dataset
from warmstart.offline.training.pipeline import train_model
from warmstart.offline.training.progress import Progress
from warmstart.schemas.events import Item, ItemChange
from warmstart.schemas.settings import Training

SUBJECTS = ("algebra", "botany", "cinema", "dialects", "ethics", "fossils")
WORDS = [f"{subject}{n}" for subject in SUBJECTS for n in range(12)]
HIERARCHY = {"categories": {"algebra": ["science"], "botany": ["science"], "fossils": ["science"]}}


def make_lecture(item_id, subject, rng, domain="lectures"):
    def make_text(word_count):
        return " ".join(f"{subject}{n}" for n in rng.integers(12, size=word_count))

    return Item(
        item_id,
        domain,
        title=make_text(2),
        description=make_text(4),
        authors=(f"{subject} speaker {rng.integers(6)}",),
        categories=(subject,),
        parent=f"{subject} school {rng.integers(3)}",
        type=("talk", "keynote")[int(rng.random() < 0.2)],
        language=("en", "sl")[int(rng.random() < 0.2)],
    )


def make_arrival(item_id, subject, seed=0, domain="lectures", arrived=NOW):
    return ItemChange(
        item_id, make_lecture(item_id, subject, np.random.default_rng(seed), domain), arrived_at_ms=arrived
    )


def make_lecture_dataset(item_count=180, user_count=500):
    """Return a dataset of lectures such as `botany-7`. Each user rates one subject and prefers keynotes."""
    rng = np.random.default_rng(0)
    items = [make_lecture(f"{SUBJECTS[n % 6]}-{n // 6}", SUBJECTS[n % 6], rng) for n in range(item_count)]
    ratings = []
    for user in range(user_count):
        subject_items = items[user % 6 :: 6]
        weights = np.array([5 if item.type == "keynote" else 1 for item in subject_items])
        ratings += [
            (user, subject_items[n].item_id, 5)
            for n in rng.choice(len(subject_items), 6, replace=False, p=weights / weights.sum())
        ]
    return make_dataset(items, ratings, hierarchy=HIERARCHY)


@cache
def train_lecture_model(ranker="blend", encoder="none"):
    return train_model(make_lecture_dataset(), Training(ranker=ranker, encoder=encoder), Progress())


def write_encoder(directory, family="bert", width=16):
    """Write a one-layer BERT with random weights and the vocabulary `WORDS`, and return the weights."""
    rng = np.random.default_rng(0)
    vocabulary = {word: n for n, word in enumerate(["[UNK]", *WORDS])}
    shapes = {
        "embeddings.word_embeddings.weight": (len(vocabulary), width),
        "embeddings.position_embeddings.weight": (130, width),
        "embeddings.token_type_embeddings.weight": (2, width),
    }
    linear = dict.fromkeys(("self.query", "self.key", "self.value", "output.dense"), (width, width))
    linear = {f"attention.{name}": shape for name, shape in linear.items()}
    for name, shape in (
        linear | {"intermediate.dense": (2 * width, width), "output.dense": (width, 2 * width)}
    ).items():
        shapes |= {f"encoder.layer.0.{name}.weight": shape, f"encoder.layer.0.{name}.bias": shape[:1]}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        shapes |= {f"{name}.LayerNorm.weight": (width,), f"{name}.LayerNorm.bias": (width,)}
    weights = {
        name: rng.normal(name.endswith("Norm.weight"), 0.3, shape).astype(np.float32) for name, shape in shapes.items()
    }
    config = {"model_type": family, "hidden_size": width, "hidden_act": "gelu", "layer_norm_eps": 1e-12}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 1}
    tokenizer = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    tokenizer |= {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
    directory.mkdir(exist_ok=True)
    save_file(weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return weights
