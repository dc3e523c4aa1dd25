"""Sentence vectors of items' text, through ONNX Runtime."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from warmstart.ranking.model.model import Model
from warmstart.ranking.model.parts import EncoderFiles
from warmstart.schemas.events import Item

EmbedFunction = Callable[[Sequence[Item]], np.ndarray]  # float16 (items, dimensions)

MAX_TOKENS = 128
_MAX_CHARACTERS = 16 * MAX_TOKENS  # more than MAX_TOKENS can cover; bounds the tokenizer's work

# By sentence-transformers' name, functions from the token states (tokens, dimensions) to one vector of any length.
POOLING_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.mean(axis=0),
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "lasttoken": lambda states: states[-1],
}


def get_encoder_text(item: Item) -> str:
    """Return the truncated title and description of `item`, which are the encoder's input."""
    return ". ".join(filter(None, (item.title[:_MAX_CHARACTERS], item.description[:_MAX_CHARACTERS])))[:_MAX_CHARACTERS]


class SentenceEncoder:
    """A thread-safe sentence encoder that loads its ONNX graph on first use."""

    def __init__(self, files: EncoderFiles) -> None:
        self._files = files
        self.name: str = files.name
        self._lock = threading.Lock()
        self._loaded: tuple[Any, Any] | None = None

    def load(self) -> tuple[Any, Any]:
        """Return the ONNX session and the tokenizer, creating them on the first call."""
        with self._lock:
            if self._loaded is None:
                os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import; by default it uploads usage data
                import onnxruntime
                from tokenizers import Tokenizer, Truncation

                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = 1
                options.log_severity_level = 3
                session = onnxruntime.InferenceSession(self._files.graph.tobytes(), options, ["CPUExecutionProvider"])
                tokenizer = Tokenizer.from_str(self._files.tokenizer.tobytes().decode())
                tokenizer.padding = None
                tokenizer.truncation = Truncation(MAX_TOKENS)
                self._loaded = session, tokenizer.compile()
            return self._loaded

    def __call__(self, items: Sequence[Item]) -> np.ndarray:
        """Return float16 unit vectors of shape (items, dimensions); zero for an item without text."""
        vectors = np.zeros((len(items), self._files.dimensions), np.float16)
        for index, item in enumerate(items):
            if text := get_encoder_text(item):
                vectors[index] = self.encode(text)
        return vectors

    def encode(self, text: str) -> np.ndarray:
        """Return the pooled token states of the prompt and `text`, normalised to unit length."""
        # One text at a time: a quantised graph scales each batch by its extremes, so other texts would change a vector.
        session, tokenizer = self.load()
        token_ids = np.array([tokenizer.encode(self._files.prompt + text).ids or [0]], np.int64)
        inputs = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        states = session.run(
            None, {graph_input.name: inputs[graph_input.name] for graph_input in session.get_inputs()}
        )[0]
        pooled = POOLING_FUNCTIONS[self._files.pooling](states.reshape(-1, states.shape[-1]))
        pooled = np.nan_to_num(pooled, posinf=0, neginf=0)
        return pooled / max(float(np.sqrt(np.square(pooled).sum())), 1e-12)


_encoders: WeakKeyDictionary[Model, SentenceEncoder] = WeakKeyDictionary()


def get_model_encoder(model: Model) -> SentenceEncoder | None:
    """Return the encoder of `model`, cached for the model's lifetime so that its graph is loaded once."""
    return _encoders.setdefault(model, SentenceEncoder(model.encoder)) if model.encoder else None
