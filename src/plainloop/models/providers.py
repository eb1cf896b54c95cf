"""Every provider is one row. Their differences are data here, not branches elsewhere."""

from typing import Literal, NamedTuple

from plainloop.errors import SetupError


class Provider(NamedTuple):
    base_url: str = ""
    key_variables: tuple[str, ...] = ()  # none: it needs no key
    wire: Literal["chat"] = "chat"
    key_header: str = "Authorization"
    url_variable: str = ""
    root: str = ""
    other_hosts: tuple[str, ...] = ()  # its own too, so the key in the environment may go there
    cap: str = "max_tokens"  # the name under which it obeys the output cap
    price_list: str = ""  # its id in genai-prices
    free: bool = False
    context_window: int | None = None  # where no price list knows better
    tool_choice: bool = True  # it accepts tool_choice: "none"
    parallel_switch: bool = True  # it accepts parallel_tool_calls
    stream_usage: bool = True  # it accepts stream_options
    json_mode: Literal["schema", "object"] = "schema"
    needs_reasoning: bool = False  # a call without reasoning_content is refused


COMPATIBLE = Provider()

PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        cap="max_completion_tokens",
        price_list="openai",
    ),
    "deepseek": Provider(
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        price_list="deepseek",
        json_mode="object",
        needs_reasoning=True,
    ),
    "qwen": Provider(
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
        other_hosts=("dashscope-intl.aliyuncs.com",),
        json_mode="object",
    ),
    # Ollama cuts a long prompt without a word, so we assume its smallest default window.
    "ollama": Provider(
        "http://localhost:11434/v1", free=True, context_window=4096, tool_choice=False
    ),
}


def split_name(name: str, base_url: str | None) -> tuple[Provider, str]:
    """The provider that a model string names, and the model's name there."""
    prefix, colon, model = name.strip().partition(":")
    provider = PROVIDERS.get(prefix.lower()) if colon else None
    if provider and model:
        return provider, model
    if base_url and prefix and not provider:
        return COMPATIBLE, name.strip()
    raise SetupError(
        f'There is no model {name!r}: write "provider:model" with one of '
        f'{", ".join(PROVIDERS)}, or "local", or pass base_url=.'
    )
