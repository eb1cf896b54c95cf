"""Convert a SmolLM2 or SmolLM3 checkpoint to GGUF, since their makers publish safetensors first."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes  # noqa: F401 - importing it teaches numpy bfloat16
import numpy as np
from safetensors import safe_open
from tqdm import tqdm  # type: ignore[import-untyped]

from plainloop.messages import Json

QUANT = gguf.GGMLQuantizationType.Q8_0


class Family(NamedTuple):
    """What llama.cpp must be told about a family of models."""

    architecture: gguf.MODEL_ARCH
    pre_tokenizer: str


FAMILIES = {  # by the `model_type` in config.json
    "llama": Family(gguf.MODEL_ARCH.LLAMA, "smollm"),
    "smollm3": Family(gguf.MODEL_ARCH.SMOLLM3, "llama-bpe"),
}

# SmolLM3's template lists the tools, but drops the model's earlier calls and shows each result as
# the user's words. This runs before it, and writes both into the text as the model knows them.
CALLS_AS_TEXT = r"""
{%- set written = namespace(messages=[], text="") -%}
{%- for message in messages -%}
  {%- if message.role == "tool" -%}
    {%- set result = "<tool_response>\n" ~ message.content ~ "\n</tool_response>" -%}
    {%- set written.text = written.text ~ ("\n" if written.text else "") ~ result -%}
  {%- else -%}
    {%- set written.text = message.content or "" -%}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set name = call.function.name | tojson -%}
    {%- set arguments = call.function.arguments | tojson -%}
    {%- set body = '{"name": ' ~ name ~ ', "arguments": ' ~ arguments ~ '}' -%}
    {%- set block = "<tool_call>\n" ~ body ~ "\n</tool_call>" -%}
    {%- set written.text = written.text ~ ("\n" if written.text else "") ~ block -%}
  {%- endfor -%}
  {%- if message.role != "tool" or loop.last or loop.nextitem.role != "tool" -%}
    {%- set turn = {"role": message.role, "content": written.text} -%}
    {%- set written.messages = written.messages + [turn] -%}
    {%- set written.text = "" -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = written.messages -%}
"""


def convert(folder: Path, target: Path) -> None:
    """Quantize the checkpoint in `folder` to 8 bits."""
    config = _read_json(folder / "config.json")
    family = FAMILIES[config["model_type"]]
    architecture = gguf.MODEL_ARCH_NAMES[family.architecture]
    writer = gguf.GGUFWriter(target, architecture)
    try:
        _add_shape(writer, config)
        _add_tokenizer(writer, folder, config)
        writer.add_tokenizer_pre(family.pre_tokenizer)
        writer.add_chat_template(_chat_template(folder))
        _add_weights(writer, folder, config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read_json(file: Path) -> Any:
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
    tokenizer = _read_json(folder / "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    types = dict.fromkeys(ids, gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        ids[added["content"]] = added["id"]
        types[added["content"]] = (
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        )
    tokens = sorted(ids, key=ids.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([types[token] for token in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_eot_token_id(config["eos_token_id"])  # else llama.cpp takes <|endoftext|> for it
    writer.add_add_bos_token(False)


def _chat_template(folder: Path) -> str:
    file = folder / "chat_template.jinja"
    if not file.exists():
        return str(_read_json(folder / "tokenizer_config.json")["chat_template"])
    template = file.read_text("utf-8")
    return template if "tool_calls" in template else CALLS_AS_TEXT + template


def _add_weights(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    architecture = FAMILIES[config["model_type"]].architecture
    gguf_names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, file in tqdm(_list_tensors(folder), "Converting the model, this once", mininterval=1):
        with safe_open(file, "np") as checkpoint:
            weights = checkpoint.get_tensor(name).astype(np.float32)
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head; the checkpoint pairs its halves.
            halves = weights.reshape(count, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        new_name = f"{gguf_names[name.removesuffix('.weight')]}.weight"
        if weights.ndim == 1:
            writer.add_tensor(new_name, weights)
        else:
            writer.add_tensor(new_name, gguf.quantize(weights, QUANT), raw_dtype=QUANT)


def _list_tensors(folder: Path) -> list[tuple[str, Path]]:
    """List each tensor's name with the file that holds it."""
    tensors: list[tuple[str, Path]] = []
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "np") as checkpoint:
            names = checkpoint.keys()
        tensors += [(name, file) for name in names]
    return tensors
