"""Loading of a sentence encoder from Hugging Face or a directory, as the part that a model stores."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warmstart.common.errors import UserError
from warmstart.ranking.features.encoder import POOLING_FUNCTIONS, SentenceEncoder, get_encoder_text
from warmstart.ranking.features.tokenization import split_words
from warmstart.ranking.model.parts import EncoderFiles
from warmstart.schemas.events import Item

# On English text the first ranks better, in half the time and a fifth of the space. It supports only English.
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_PINNED_REVISIONS = {
    ENGLISH_ENCODER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL_ENCODER: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}

_ENGLISH_LANGUAGE_PATTERN = re.compile(r"(en|eng|english)([-_].*)?", re.IGNORECASE)
_ENGLISH_FUNCTION_WORDS = frozenset(
    ("the", "and", "of", "with", "from", "that", "this", "you", "your", "how", "what", "his", "by")
)
_MAX_SHORT_TEXT_WORDS = 20
_MIN_VOCABULARY_SHARE = 0.6  # of title words: over 0.8 in large English catalogues, about 0.1 in Slovene ones
_GRAPH_PATHS = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_ERROR_HINT = "Set `encoder` (--encoder) to a Hugging Face name, to a directory with the encoder's files, or to none."

FileResolver = Callable[[str], Path | None]  # returns the path of one of the encoder's files, or None if it is missing


def load_english_vocabulary() -> Collection[str]:
    """Return the tokens of the English encoder, most of which are whole words."""
    path = _download_file(ENGLISH_ENCODER, "tokenizer.json")
    return json.loads(path.read_bytes())["model"]["vocab"] if path else ()


def choose_encoder(
    items: Sequence[Item], load_vocabulary: Callable[[], Collection[str]] = load_english_vocabulary
) -> str:
    """Return ENGLISH_ENCODER if at least 80% of the words are English, else MULTILINGUAL_ENCODER.

    A title such as "Wool Hat" has no function word, so such titles are classified together, by vocabulary.
    """
    items_with_text = [item for item in items if get_encoder_text(item)]
    english_word_count = word_count = 0
    undecided_words: list[str] = []
    for item in items_with_text[:: len(items_with_text) // 5000 + 1]:
        item_words = split_words(text := get_encoder_text(item))
        is_english = (
            _ENGLISH_LANGUAGE_PATTERN.fullmatch(item.language)
            if item.language
            else not _ENGLISH_FUNCTION_WORDS.isdisjoint(item_words)
        )
        english_word_count += len(item_words) * bool(is_english)
        word_count += len(item_words)
        if (
            not is_english
            and not item.language
            and len(item_words) <= _MAX_SHORT_TEXT_WORDS
            and all(map(str.isascii, filter(str.isalpha, text)))
        ):
            undecided_words += item_words
    if english_word_count < 0.8 * word_count <= english_word_count + len(undecided_words):
        vocabulary = load_vocabulary()
        informative_words = [word for word in undecided_words if word.isalpha() and len(word) > 2]
        english_word_count += len(undecided_words) * (
            sum(word in vocabulary for word in informative_words) >= _MIN_VOCABULARY_SHARE * len(informative_words)
        )
    return ENGLISH_ENCODER if english_word_count >= 0.8 * word_count > 0 else MULTILINGUAL_ENCODER


def fetch_encoder(source: str) -> EncoderFiles:
    """Load the encoder at `source`, a directory or a Hugging Face NAME[@REVISION]. Raise UserError if unusable."""
    directory = Path(source).expanduser()
    if directory.is_dir():
        return _pack_encoder(
            source, lambda file_name: directory / file_name if (directory / file_name).is_file() else None
        )
    if source.startswith((".", "/", "~")) or directory.exists():
        raise UserError(f"The encoder {source!r} is not a directory. {_ERROR_HINT}")
    return _pack_encoder(source, lambda file_name: _download_file(source, file_name))


def _download_file(source: str, file_name: str) -> Path | None:
    """Return the local path of `file_name` from `source`, a NAME[@REVISION], or None if the hub does not have it."""
    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = source.partition("@")
    try:
        return Path(hf_hub_download(repository, file_name, revision=revision or _PINNED_REVISIONS.get(repository)))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        if isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404:
            return None  # a mirror's 404 need not say whether the file or the repository is missing
        raise UserError(f"Could not download the encoder {source!r}: {_format_cause(error)} {_ERROR_HINT}") from None


def _pack_encoder(source: str, resolve_file: FileResolver) -> EncoderFiles:
    try:
        if not (path := resolve_file("tokenizer.json")):
            raise ValueError("it does not exist, or has no tokenizer.json")
        tokenizer = path.read_bytes()
        graph = _load_graph(resolve_file)
        pooling = _read_pooling_mode(resolve_file)
        prompt = _read_prompt(resolve_file)
        # Mean pooling without a prompt adds nothing, so that older models' cached vectors remain valid.
        digest = hashlib.sha256(graph + tokenizer + f"{pooling}:{prompt}".removeprefix("mean:").encode()).hexdigest()
        encoder_files = EncoderFiles(
            source, digest[:32], np.frombuffer(graph, np.uint8), np.frombuffer(tokenizer, np.uint8), 0, pooling, prompt
        )
        return encoder_files._replace(dimensions=len(SentenceEncoder(encoder_files).encode("a trial")))
    except UserError:
        raise
    except Exception as error:  # ONNX Runtime's and safetensors' errors share no narrower class
        raise UserError(f"Cannot use the encoder {source!r}: {_format_cause(error)} {_ERROR_HINT}") from None


def _load_graph(resolve_file: FileResolver) -> bytes:
    """Return an ONNX graph: built from the weights for a supported BERT variant, else the encoder's own."""
    from safetensors.numpy import load_file

    from warmstart.offline.training.content.bert_graph import SUPPORTED_MODEL_TYPES, build_bert_graph

    config = _read_json(resolve_file, "config.json")
    if (
        config.get("model_type") in SUPPORTED_MODEL_TYPES
        and config["hidden_act"] == "gelu"
        and (path := resolve_file("model.safetensors"))
    ):
        return build_bert_graph(config, load_file(path))
    if path := next(filter(None, map(resolve_file, _GRAPH_PATHS)), None):
        return path.read_bytes()
    raise ValueError(f"it has neither a BERT's config.json and model.safetensors, nor one of {', '.join(_GRAPH_PATHS)}")


def _read_pooling_mode(resolve_file: FileResolver) -> str:
    """Return the mode of the encoder's sentence-transformers Pooling module, or "mean" if it has none."""
    modules = _read_json(resolve_file, "modules.json")
    directory = next((module["path"] for module in modules if module["type"].endswith(".Pooling")), "1_Pooling")
    config = _read_json(resolve_file, f"{directory}/config.json")
    flags = [name for name, is_set in config.items() if name.startswith("pooling_mode_") and is_set]
    modes = [re.sub("^pooling_mode_|(?<!_len)_tokens?$", "", flag) for flag in flags]
    mode = str(config.get("pooling_mode") or "+".join(modes) or "mean")
    if mode not in POOLING_FUNCTIONS:
        raise ValueError(f"its pooling mode is {mode}, and not one of {', '.join(POOLING_FUNCTIONS)}")
    return mode


def _read_prompt(resolve_file: FileResolver) -> str:
    """Return the encoder's prompt for documents, or else its default prompt, or else ""."""
    config = _read_json(resolve_file, "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    names = ("document", "passage", "corpus", config.get("default_prompt_name"))
    return next(filter(None, map(prompts.get, names)), "")


def _read_json(resolve_file: FileResolver, file_name: str) -> Any:
    """Return the parsed contents of `file_name`, or an empty dict if it is missing."""
    return json.loads(path.read_bytes()) if (path := resolve_file(file_name)) else {}


def _format_cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".") + "."
