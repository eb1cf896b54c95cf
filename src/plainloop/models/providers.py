"""Every provider is one row. Their differences are data here, not branches elsewhere."""

import re
from typing import Literal, NamedTuple

from plainloop.errors import SetupError
from plainloop.messages import Json

MCT = "max_completion_tokens"


class Provider(NamedTuple):
    base_url: str = ""
    key_variables: tuple[str, ...] = ()  # none: it needs no key
    price_list: str = ""  # in prices.toml or genai-prices, or "free"
    wire: Literal["chat", "responses", "messages"] = "chat"
    key_header: str = "Authorization"
    # Its own too, so its key may go there; each with its price list. ".x" is any host under x.
    other_hosts: dict[str, str] | None = None
    url_variable: str = ""  # holds the address, where each customer has their own
    root: str = ""  # the path that an address without one gets
    models: dict[str, Json] | None = None  # changes to the row, by the start of a model's name

    cap: str = "max_tokens"  # the name under which Chat obeys the output cap
    thinking_cap: str = ""  # the name of a second cap, where the first leaves reasoning out
    thinks: bool = False  # unless enable_thinking says otherwise
    stream_to_think: bool = False
    reasoning_apart: bool = False  # its count of output tokens leaves reasoning out
    max_output: int = 8192
    context_window: int | None = None  # only where a prompt that is too long is not refused
    cache_write: float = 1  # times the input price
    asks_for_cache: bool = False  # it caches only when asked

    tool_choice: bool = True  # it accepts tool_choice: "none"
    parallel_default: bool | None = True  # of parallel_tool_calls; None: it has no such switch
    stream_usage: bool = True  # it accepts stream_options
    sampling: bool = True  # it accepts temperature, top_p and top_k
    pdf: bool = True  # in Chat
    json_mode: Literal["schema", "object", ""] = "schema"
    json_with_tools: bool = False  # elsewhere a constrained reply is refused, or cannot call
    simple_schemas: bool = False
    call_id: str = ""  # the pattern of the ids that it accepts
    user_after_tool: bool = True  # a user message may follow a tool's result
    needs_reasoning: str | None = None  # the reasoning_content of a turn that it did not make
    needs_signature: str = ""  # the signature of a call that it did not make

    def for_model(self, model: str) -> "Provider":
        row = self
        for pattern, changes in (self.models or {}).items():
            if re.match(pattern, model, re.IGNORECASE):
                row = row._replace(**changes)
        return row


COMPATIBLE = Provider()

# fmt: off
PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1", ("OPENAI_API_KEY",), "openai", "responses",
        cap=MCT, cache_write=1.25, json_with_tools=True, call_id=".{1,40}",
        models={r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05": {"max_output": 4096, "json_mode": ""}},
    ),
    "azure": Provider(
        "", ("AZURE_OPENAI_API_KEY",), "azure", key_header="api-key",
        url_variable="AZURE_OPENAI_ENDPOINT", root="/openai/v1",
        other_hosts={".openai.azure.com": "azure", ".services.ai.azure.com": "azure",
                     ".cognitiveservices.azure.com": "azure"},
        cap=MCT, cache_write=1.25, json_with_tools=True, call_id=".{1,40}", pdf=False,
        models={r"gpt-(5\.[4-9]|[6-9]|.*-(pro|codex))": {"wire": "responses"}},
    ),
    "anthropic": Provider(
        "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), "anthropic", "messages",
        key_header="x-api-key", cache_write=1.25, asks_for_cache=True, json_with_tools=True,
        call_id="[A-Za-z0-9_-]+",
        models={
            r"claude-3-(haiku|opus|sonnet)": {"max_output": 4096},
            r"claude-(3|\w+-4-(0|1|2025))": {"json_mode": ""},
            r"claude-(opus-4-[7-9]|[a-z]+-[5-9])": {"sampling": False},
        },
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"), "google", parallel_default=None,
        simple_schemas=True, needs_signature="skip_thought_signature_validator",
    ),
    "deepseek": Provider(
        "https://api.deepseek.com", ("DEEPSEEK_API_KEY",), "deepseek",
        json_mode="object", needs_reasoning="",
    ),
    "qwen": Provider(
        "https://dashscope.aliyuncs.com/compatible-mode/v1", ("DASHSCOPE_API_KEY",), "qwen",
        other_hosts={"dashscope-intl.aliyuncs.com": "qwen-intl", "dashscope-us.aliyuncs.com": "",
                     ".cn-beijing.maas.aliyuncs.com": "qwen", ".maas.aliyuncs.com": ""},
        thinking_cap="thinking_budget", stream_to_think=True, parallel_default=False,
        json_mode="object", pdf=False,
        models={
            r"qwq|qvq|qwen3\.|qwen3-[\d.]+b(?!.*instruct)|.*thinking|deepseek-r1": {"thinks": True},
            r"qwen3\.[5-9]-(plus|flash)|qwen3\.[7-9]-max|qwen[4-9]|kimi-k(2\.[5-9]|[3-9])|glm-[5-9]"
            r"|deepseek-v[4-9]|minimax-m(2\.[5-9]|[3-9])": {"cap": MCT, "thinking_cap": ""},
        },
    ),
    "kimi": Provider(
        "https://api.moonshot.cn/v1", ("MOONSHOT_API_KEY",), "moonshotai",
        other_hosts={"api.moonshot.ai": "moonshotai"}, parallel_default=None,
        json_mode="object", simple_schemas=True,
        models={
            r"kimi-k(2\.[5-9]|[3-9])": {"sampling": False, "needs_reasoning": " "},
            r".*thinking": {"needs_reasoning": " "},
            r"moonshot-v1-8k": {"max_output": 2048},
        },
    ),
    "glm": Provider(
        "https://open.bigmodel.cn/api/paas/v4", ("ZHIPUAI_API_KEY", "ZAI_API_KEY"), "zhipuai",
        other_hosts={"api.z.ai": "zai"}, tool_choice=False, parallel_default=None,
        stream_usage=False, json_mode="object", models={r"glm-4(-|$)": {"max_output": 4095}},
    ),
    # Its max_tokens leaves reasoning out, and it refuses both caps at once.
    "doubao": Provider(
        "https://ark.cn-beijing.volces.com/api/v3", ("ARK_API_KEY",), "doubao", cap=MCT,
        other_hosts={"ark.ap-southeast.bytepluses.com": ""},
        models={r"doubao-(1[-.]5|pro|lite)(?!.*thinking)": {"cap": "max_tokens"}},
    ),
    "minimax": Provider(
        "https://api.minimaxi.com/v1", ("MINIMAX_API_KEY",), "minimax", cap=MCT,
        other_hosts={"api.minimax.io": "minimax"}, parallel_default=None, json_mode="",
    ),
    "siliconflow": Provider(
        "https://api.siliconflow.cn/v1", ("SILICONFLOW_API_KEY",),
        other_hosts={"api.siliconflow.com": ""}, thinking_cap="thinking_budget", thinks=True,
        parallel_default=None, json_mode="object", models={r".*instruct": {"thinks": False}},
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), "openrouter",
        models={r"anthropic/": {"asks_for_cache": True, "cache_write": 1.25, "json_mode": ""}},
    ),
    "groq": Provider("https://api.groq.com/openai/v1", ("GROQ_API_KEY",), "groq", cap=MCT),
    "mistral": Provider(
        "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), "mistral",
        stream_usage=False, call_id="[A-Za-z0-9]{9}", user_after_tool=False,
    ),
    "xai": Provider("https://api.x.ai/v1", ("XAI_API_KEY",), "x-ai", cap=MCT, reasoning_apart=True),
    # Ollama cuts a long prompt without a word, so we assume its smallest default window.
    "ollama": Provider(
        "http://localhost:11434/v1", (), "free", root="/v1", other_hosts={"ollama.com": ""},
        context_window=4096, tool_choice=False,
        models={r".*[:-]cloud$": {"price_list": "", "context_window": None}},
    ),
    "vllm": Provider("http://localhost:8000/v1", (), "free", root="/v1"),
    "llamacpp": Provider(
        "http://localhost:8080/v1", (), "free", root="/v1", parallel_default=False,
    ),
    "lmstudio": Provider("http://localhost:1234/v1", (), "free", root="/v1"),
}
PROVIDERS["zai"] = PROVIDERS["glm"]._replace(  # GLM outside China, with accounts of its own
    base_url="https://api.z.ai/api/paas/v4", key_variables=("ZAI_API_KEY",), price_list="zai",
)
ALIASES = {
    "azure-openai": "azure", "claude": "anthropic", "google": "gemini", "dashscope": "qwen",
    "alibaba": "qwen", "moonshot": "kimi", "moonshotai": "kimi", "zhipu": "glm", "zhipuai": "glm",
    "ark": "doubao", "volcengine": "doubao", "grok": "xai", "x-ai": "xai",
    "llama.cpp": "llamacpp", "llama-cpp": "llamacpp", "lm-studio": "lmstudio",
}
# fmt: on


def split_name(name: str, base_url: str | None) -> tuple[Provider, str]:
    """The provider that a model string names, and the model's name there."""
    prefix, colon, model = name.strip().partition(":")
    prefix = prefix.lower().replace("_", "-")
    provider = PROVIDERS.get(ALIASES.get(prefix, prefix)) if colon else None
    if provider and model.strip():
        return provider, model.strip()
    if base_url and prefix and not provider:
        return COMPATIBLE, name.strip()
    raise SetupError(
        f'There is no model {name!r}: write "provider:model" with one of '
        f'{", ".join(PROVIDERS)}, or "local", or pass base_url=.'
    )
