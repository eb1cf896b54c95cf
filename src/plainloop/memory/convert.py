"""Writes a BERT checkpoint as an 8-bit ONNX graph, so that it runs quickly with no torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

FILES = ["config.json", "model.safetensors"]


def convert(folder: Path, target: Path) -> None:
    """Write a graph from a text's `tokens` to their mean vector, or to a classifier's score."""
    graph = _Graph(folder)
    states = graph.embed("tokens")
    for number in range(graph.config["num_hidden_layers"]):
        states = graph.layer(states, f"encoder.layer.{number}")
    if "classifier.dense.weight" in graph.weights:
        first = graph.dense(graph.add("Gather", states, np.array(0), axis=1), "classifier.dense")
        result = graph.dense(graph.add("Tanh", first), "classifier.out_proj")
    else:
        result = graph.add("ReduceMean", states, axes=[1], keepdims=0)
    inputs = [helper.make_tensor_value_info("tokens", TensorProto.INT64, [1, "length"])]
    outputs = [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
    whole = helper.make_graph(graph.nodes, "bert", inputs, outputs, graph.constants)
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(whole, opset_imports=versions, ir_version=8), target, "protobuf")


class _Graph:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_bytes())
        stored = load_file(folder / "model.safetensors")
        self.weights = {name.removeprefix("roberta."): value for name, value in stored.items()}
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name. Inputs are arrays or earlier outputs' names."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        domain, _, kind = operator.rpartition(".")
        output = f"output{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], domain=domain, **attributes))
        return output

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def embed(self, tokens: str) -> str:
        words, positions, types = (
            self.weights[f"embeddings.{kind}_embeddings.weight"]
            for kind in ("word", "position", "token_type")
        )
        if "roberta" in self.config["model_type"]:
            positions = positions[2:]  # it counts from after its padding token
        looked_up = self.add("Gather", words.astype(np.float16), tokens)
        length = self.add("Shape", tokens, start=1)
        placed = self.add(
            "Slice", (positions + types[0])[None], np.array([0]), length, np.array([1])
        )
        return self.norm(self.add("Cast", looked_up, to=TensorProto.FLOAT), placed, "embeddings")

    def layer(self, states: str, name: str) -> str:
        parts = [
            self.dense(states, f"{name}.attention.self.{p}") for p in ("query", "key", "value")
        ]
        heads = self.config["num_attention_heads"]
        mixed = self.add("com.microsoft.MultiHeadAttention", *parts, num_heads=heads)
        mixed = self.dense(mixed, f"{name}.attention.output.dense")
        states = self.norm(mixed, states, f"{name}.attention.output")
        wide = self.add("com.microsoft.Gelu", self.dense(states, f"{name}.intermediate.dense"))
        return self.norm(self.dense(wide, f"{name}.output.dense"), states, f"{name}.output")

    def dense(self, states: str, name: str) -> str:
        matrix, bias = self.weights[f"{name}.weight"].T, self.weights[f"{name}.bias"]
        scale = np.abs(matrix).max(axis=0) / 63  # a full 127 overflows on processors without VNNI
        rounded = np.round(matrix / scale).astype(np.int8)
        return self.add("com.microsoft.DynamicQuantizeMatMul", states, rounded, scale, "", bias)

    def norm(self, states: str, skipped: str, name: str) -> str:
        weights = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        total = self.add("Add", states, skipped)
        return self.add(
            "LayerNormalization", total, *weights, epsilon=self.config["layer_norm_eps"]
        )
