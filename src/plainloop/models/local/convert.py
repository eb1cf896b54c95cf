"""Writes a SmolLM2 checkpoint as GGUF, since its makers publish safetensors first."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - importing it teaches numpy bfloat16
import numpy as np
from safetensors import safe_open
from tqdm import tqdm  # type: ignore[import-untyped]

from plainloop.messages import Json

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
ARCHITECTURE = gguf.MODEL_ARCH.LLAMA
QUANT = gguf.GGMLQuantizationType.Q8_0


def convert(folder: Path, target: Path) -> None:
    """Quantize the checkpoint in `folder` to 8 bits."""
    config = _read(folder / "config.json")
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])
    try:
        _add_shape(writer, config)
        _add_tokenizer(writer, folder, config)
        _add_weights(writer, folder, config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes())


def _add_shape(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    tokenizer = _read(folder / "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_eot_token_id(config["eos_token_id"])  # else llama.cpp takes <|endoftext|> for it
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read(folder / "tokenizer_config.json")["chat_template"])


def _add_weights(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    renamed = gguf.get_tensor_name_map(ARCHITECTURE, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with safe_open(folder / "model.safetensors", "np") as checkpoint:
        for name in tqdm(checkpoint.keys(), "Converting the model, this once", mininterval=1):
            weights = checkpoint.get_tensor(name).astype(np.float32)
            if count := heads.get(name.split(".")[-2]):
                # llama.cpp rotates neighbouring rows of a head; the checkpoint pairs its halves.
                halves = weights.reshape(count, 2, -1, weights.shape[1])
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
            new_name = f"{renamed[name.removesuffix('.weight')]}.weight"
            if weights.ndim == 1:
                writer.add_tensor(new_name, weights)
            else:
                writer.add_tensor(new_name, gguf.quantize(weights, QUANT), raw_dtype=QUANT)
