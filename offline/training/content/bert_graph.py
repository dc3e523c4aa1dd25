"""Conversion of BERT or RoBERTa weights to an 8-bit ONNX graph, without PyTorch or an export step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SUPPORTED_MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
_OPSET = 20
_IR_VERSION = 9
_MAX_QUANTISED_WEIGHT = 63  # seven bits: with eight, processors without VNNI overflow when they add pairs of products


def build_bert_graph(config: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> bytes:
    """Return a serialised ONNX model from unpadded `input_ids` (1, tokens) to final states (tokens, width)."""
    builder = _GraphBuilder(config, weights)
    states = builder.add_embeddings("input_ids")
    for layer in range(config["num_hidden_layers"]):
        states = builder.add_layer(states, f"encoder.layer.{layer}")
    graph_proto = helper.make_graph(
        builder.nodes,
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, "tokens"])],
        [helper.make_tensor_value_info(states, TensorProto.FLOAT, ["tokens", config["hidden_size"]])],
        builder.constants,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph_proto, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()


def _quantise_rows(matrix: np.ndarray, max_value: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `matrix` as int8 values within +/- `max_value`, and each row's scale."""
    scales = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / max_value
    return np.round(matrix / scales[:, None]).astype(np.int8), scales


class _GraphBuilder:
    """Accumulates ONNX nodes and constants. Each `add_` method returns the name of its output tensor."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> None:
        self.config = config
        self.weights = {
            name.removeprefix("bert.").removeprefix("roberta."): array.astype(np.float32, copy=False)
            for name, array in weights.items()
        }
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add_node(self, op_type: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, input_names, [output := f"v{len(self.nodes)}"], **attributes))
        return output

    def _add_constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, name := f"c{len(self.constants)}"))
        return name

    def add_embeddings(self, input_name: str) -> str:
        ids = self.add_node("Reshape", input_name, np.array([-1]))
        table, scales = _quantise_rows(self.weights["embeddings.word_embeddings.weight"], 127)
        word_embeddings = self.add_node("Cast", self.add_node("Gather", table, ids), to=TensorProto.FLOAT)
        word_embeddings = self.add_node("Mul", word_embeddings, self.add_node("Gather", scales[:, None], ids))
        first_position = 0 if self.config["model_type"] == "bert" else self.config["pad_token_id"] + 1
        position_embeddings = self.weights["embeddings.position_embeddings.weight"][first_position:]
        position_embeddings = position_embeddings + self.weights["embeddings.token_type_embeddings.weight"][0]
        return self.add_residual_norm(
            word_embeddings,
            self.add_node("Slice", position_embeddings, np.array([0]), self.add_node("Shape", ids)),
            "embeddings",
        )

    def add_layer(self, states: str, name: str) -> str:
        head_count = self.config["num_attention_heads"]
        head_width = self.config["hidden_size"] // head_count

        def project_heads(projection: str, permutation: list[int]) -> str:
            projected = self.add_linear(states, f"{name}.attention.self.{projection}")
            return self.add_node(
                "Transpose",
                self.add_node("Reshape", projected, np.array([-1, head_count, head_width])),
                perm=permutation,
            )

        scores = self.add_node("MatMul", project_heads("query", [1, 0, 2]), project_heads("key", [1, 2, 0]))
        attention = self.add_node("Softmax", self.add_node("Mul", scores, np.array(head_width**-0.5, np.float32)))
        context = self.add_node(
            "Transpose", self.add_node("MatMul", attention, project_heads("value", [1, 0, 2])), perm=[1, 0, 2]
        )
        context = self.add_linear(
            self.add_node("Reshape", context, np.array([-1, head_count * head_width])), f"{name}.attention.output.dense"
        )
        states = self.add_residual_norm(context, states, f"{name}.attention.output")
        intermediate = self.add_node("Gelu", self.add_linear(states, f"{name}.intermediate.dense"))
        return self.add_residual_norm(self.add_linear(intermediate, f"{name}.output.dense"), states, f"{name}.output")

    def add_linear(self, states: str, name: str) -> str:
        matrix, scales = _quantise_rows(self.weights[f"{name}.weight"], _MAX_QUANTISED_WEIGHT)
        # Tensor names are part of the digest that identifies a stored encoder, so they must not change.
        quantised, scale, zero_point = (f"{name}.{suffix}" for suffix in ("whole", "scale", "zero"))
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [states], [quantised, scale, zero_point]))
        product = self.add_node("MatMulInteger", quantised, matrix.T, zero_point, np.zeros(len(scales), np.int8))
        product = self.add_node(
            "Mul", self.add_node("Cast", product, to=TensorProto.FLOAT), self.add_node("Mul", scale, scales)
        )
        return self.add_node("Add", product, self.weights[f"{name}.bias"])

    def add_residual_norm(self, update: str, states: str, name: str) -> str:
        scale, shift = (self.weights[f"{name}.LayerNorm.{suffix}"] for suffix in ("weight", "bias"))
        epsilon = self.config["layer_norm_eps"]
        return self.add_node("LayerNormalization", self.add_node("Add", update, states), scale, shift, epsilon=epsilon)
