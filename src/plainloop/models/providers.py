"""The provider table, and the way from "provider:model" to an address and a key.

Every provider is one row. Their differences are data here, not branches elsewhere.
"""

import os
import re
from typing import TYPE_CHECKING

from plainloop._util.redaction import conceal
from plainloop.errors import SetupError
from plainloop.messages import Json
from plainloop.models.formats.endpoint import Endpoint, Provider
from plainloop.models.limits import LIMITS

if TYPE_CHECKING:
    from yarl import URL

MCT = "max_completion_tokens"
SHORT_ID = "[A-Za-z0-9]{9}"
NO_SIGNATURE = "skip_thought_signature_validator"
RESPONSES: Json = {"wire": "responses", "pdf": "file"}
COMPATIBLE = Provider()

_AWS_REGION = r"[a-z]{2}(-[a-z]+)+-\d+"
_PUBLISHER = re.compile(r".*/|([a-z]+\.)+(?=[a-z])")  # "openai/" or "us.openai."
_GEMINI: Json = {
    "parallel_default": None,
    "simple_schemas": True,
    "plain_names": True,
    "plain_keys": True,
    "pdf": "image_url",
    "think_tag": "thought",
    "needs_signature": NO_SIGNATURE,
}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _azure_url() -> str:
    return _variable("AZURE_OPENAI_ENDPOINT")


def _bedrock_url() -> str:
    region = _variable("AWS_REGION") or _variable("AWS_DEFAULT_REGION")
    return region and f"https://bedrock-runtime.{region}.amazonaws.com"


def _vertex_url() -> str:
    project = _variable("GOOGLE_CLOUD_PROJECT")
    location = _variable("GOOGLE_CLOUD_LOCATION") or "global"
    host = "aiplatform" if location == "global" else f"{location}-aiplatform"
    path = f"/v1/projects/{project}/locations/{location}/endpoints/openapi"
    return project and f"https://{host}.googleapis.com{path}"


# fmt: off
PROVIDERS = {
    "openai": Provider(
        "https://api.openai.com/v1", ("OPENAI_API_KEY",), "openai", "responses",
        cap=MCT, cache_write=1.25, json_with_tools=True, call_id=".{1,40}", cache_key=True,
        models={
            r"gpt-3|gpt-4(-|$)|gpt-4o-2024-05": {"json_mode": ""},
            r"gpt-(6\.[2-9]|[7-9])": {"instructions_in_input": True},
        },
    ),
    "azure": Provider(
        "", ("AZURE_OPENAI_API_KEY",), "azure", key_header="api-key",
        find_url=_azure_url, url_variable="AZURE_OPENAI_ENDPOINT", root="/openai/v1",
        other_hosts={r".+\.(openai|services\.ai|cognitiveservices)\.azure\.com": "azure"},
        cap=MCT, cache_write=1.25, json_with_tools=True, call_id=".{1,40}", cache_key=True, pdf="",
        models={r"gpt-(5\.[4-9]|[6-9]|.*-(pro|codex))": RESPONSES},
    ),
    "anthropic": Provider(
        "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), "anthropic", "messages",
        key_header="x-api-key", cache_write=1.25, asks_for_cache=True, json_with_tools=True,
        call_id="[A-Za-z0-9_-]+", plain_keys=True,
        models={
            r"claude-(3|\w+-4-(0|1|2025))": {"json_mode": ""},
            r"claude-(opus-4-[7-9]|[a-z]+-[5-9])": {"sampling": False},
        },
    ),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"), "google", **_GEMINI,
    ),
    "vertex": Provider(
        "", ("VERTEX_ACCESS_TOKEN",), "google",
        find_url=_vertex_url, url_variable="GOOGLE_CLOUD_PROJECT",
        other_hosts={r"([a-z]+-[a-z]+\d+-)?aiplatform\.googleapis\.com": "google"},
        models={r"google/gemini": _GEMINI},
    ),
    "bedrock": Provider(
        "", ("AWS_BEARER_TOKEN_BEDROCK",), "aws",
        find_url=_bedrock_url, url_variable="AWS_REGION", root="/openai/v1",
        other_hosts={rf"bedrock-runtime\.{_AWS_REGION}\.amazonaws\.com": "aws",
                     rf"bedrock-mantle\.{_AWS_REGION}\.api\.aws": "aws"},
        cap=MCT, plain_keys=True, pdf="",
        models={
            r"openai\.gpt-oss": {"think_tag": "reasoning"},
            r"(\w+\.)?openai\.gpt-[5-9]": RESPONSES,
        },
    ),
    "deepseek": Provider(
        "https://api.deepseek.com", ("DEEPSEEK_API_KEY",), "deepseek",
        json_mode="object", needs_reasoning="", pdf="",
        models={r"deepseek-(v4-pro|chat|reasoner)": {"images": False}},
    ),
    "qwen": Provider(
        "https://dashscope.aliyuncs.com/compatible-mode/v1", ("DASHSCOPE_API_KEY",), "qwen",
        other_hosts={r"dashscope-intl\.aliyuncs\.com": "qwen-intl",
                     r".+\.cn-beijing\.maas\.aliyuncs\.com": "qwen",
                     r"(dashscope-us|.+\.maas)\.aliyuncs\.com": ""},
        thinking_cap="thinking_budget", stream_to_think=True, parallel_default=False,
        json_mode="object", pdf="",
        models={
            r"qwq|qvq|qwen3\.|qwen3-[\d.]+b(?!.*instruct)|.*thinking|deepseek-r1": {"thinks": True},
            r"qwen3\.[5-9]-(plus|flash)|qwen3\.[7-9]-max|qwen[4-9]|kimi-k(2\.[5-9]|[3-9])|glm-[5-9]"
            r"|deepseek-v[4-9]|minimax-m(2\.[5-9]|[3-9])": {"cap": MCT, "thinking_cap": ""},
        },
    ),
    "kimi": Provider(
        "https://api.moonshot.cn/v1", ("MOONSHOT_API_KEY",), "moonshotai",
        other_hosts={r"api\.moonshot\.ai": "moonshotai"}, parallel_default=None,
        json_mode="object", simple_schemas=True, plain_names=True, cache_key=True, pdf="",
        models={
            r"kimi-k(2\.[5-9]|[3-9])": {"sampling": False, "needs_reasoning": " "},
            r".*thinking": {"needs_reasoning": " "},
        },
    ),
    "glm": Provider(
        "https://open.bigmodel.cn/api/paas/v4", ("ZHIPUAI_API_KEY", "ZAI_API_KEY"), "zhipuai",
        other_hosts={r"api\.z\.ai": "zai"}, tool_choice=False, parallel_default=None,
        stream_usage=False, json_mode="object",
    ),
    # Its max_tokens leaves reasoning out, and it refuses both caps at once.
    "doubao": Provider(
        "https://ark.cn-beijing.volces.com/api/v3", ("ARK_API_KEY",), "doubao", cap=MCT,
        other_hosts={r"ark\.ap-southeast\.bytepluses\.com": ""},
        models={r"doubao-(1[-.]5|pro|lite)(?!.*thinking)": {"cap": "max_tokens"}},
    ),
    "minimax": Provider(
        "https://api.minimaxi.com/v1", ("MINIMAX_API_KEY",), "minimax", cap=MCT,
        other_hosts={r"api\.minimax\.io": "minimax"}, parallel_default=None, json_mode="",
    ),
    "siliconflow": Provider(
        "https://api.siliconflow.cn/v1", ("SILICONFLOW_API_KEY",),
        other_hosts={r"api\.siliconflow\.com": ""}, thinking_cap="thinking_budget", thinks=True,
        parallel_default=None, json_mode="object", models={r".*instruct": {"thinks": False}},
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), "openrouter", cache_key=True,
        models={
            r"~?anthropic/": {
                "asks_for_cache": True, "cache_write": 1.25, "json_mode": "", "plain_keys": True,
            },
            r"~?(google/gemini|moonshotai/)": {"simple_schemas": True, "plain_names": True},
        },
    ),
    "groq": Provider("https://api.groq.com/openai/v1", ("GROQ_API_KEY",), "groq", cap=MCT, pdf=""),
    "together": Provider(
        "https://api.together.xyz/v1", ("TOGETHER_API_KEY",), "together",
        other_hosts={r"api\.together\.ai": "together"}, pdf="",
    ),
    "fireworks": Provider(
        "https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY",), "fireworks",
        cache_key=True, pdf="",
    ),
    "cerebras": Provider(
        "https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",), "cerebras", cap=MCT, pdf="",
    ),
    "mistral": Provider(
        "https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), "mistral",
        stream_usage=False, call_id=SHORT_ID, user_after_tool=False,
        cache_key=True, pdf="document_url",
    ),
    "xai": Provider(
        "https://api.x.ai/v1", ("XAI_API_KEY",), "x-ai", cap=MCT, reasoning_apart=True,
        obeys_cap=False, models={r".*non-reasoning": {"obeys_cap": True}},
    ),
    # Ollama cuts a long prompt without a word, so we assume its smallest default window.
    "ollama": Provider(
        "http://localhost:11434/v1", (), "free", root="/v1", other_hosts={r"ollama\.com": ""},
        context_window=4096, tool_choice=False,
        models={r".*[:-]cloud$": {"price_list": "", "context_window": None}},
    ),
    "vllm": Provider("http://localhost:8000/v1", (), "free", root="/v1"),
    "llamacpp": Provider(
        "http://localhost:8080/v1", (), "free", root="/v1", parallel_default=False,
        keep_alive=False,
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
    "aws": "bedrock", "vertex-ai": "vertex", "together-ai": "together", "fireworks-ai": "fireworks",
}
# fmt: on


def split_name(name: str, base_url: str | None) -> tuple[Provider, str]:
    """Return the provider that a model string names, and the model's name there."""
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


def resolve(name: str, base_url: str | None = None, api_key: object = None) -> Endpoint:
    """Find a model's address, row and key, or raise SetupError.

    A key in the environment goes only to its own provider. If `api_key` is a function, the
    endpoint has no key: the caller gets one for each request.
    """
    provider, model = split_name(name, base_url)
    home = provider.find_url() if provider.find_url else provider.base_url
    if not (base_url or home):
        raise SetupError(
            f"{name} needs an address: set {provider.url_variable}, or pass base_url=."
        )
    url = _parse(base_url or home, name)
    if provider is COMPATIBLE:
        # A bare name at a known host has that provider's quirks and prices, but not its key.
        rows = (row for row in PROVIDERS.values() if row.wire != "messages" and _host(row, url))
        provider = _for_model(next(rows, COMPATIBLE), model)
        provider = provider._replace(wire="chat", key_variables=())
    else:
        provider = _for_model(provider, model)
        if url.path.rstrip("/") in ("", provider.root.rpartition("/")[0]):
            url = url.with_path(provider.root, keep_query=True)
    host = _host(provider, url)
    if provider.other_hosts and host in provider.other_hosts:
        provider = provider._replace(price_list=provider.other_hosts[host])

    at_home = bool(host)
    if provider.find_url and home:  # another customer's address is not the key's own
        at_home = url.origin() == _parse(home, name).origin()
    variables = provider.key_variables if at_home else ()
    if provider.key_variables and (host or at_home) and not _has_key(api_key, variables):
        remedy = f"set {variables[0]}, or pass api_key=" if variables else "pass api_key="
        raise SetupError(f"{name} needs a key for {url.host}: {remedy}.")
    if url.user and provider.key_header == "Authorization" and _has_key(api_key, variables):
        raise SetupError(f"{name} has both a key and a user name in base_url: remove one.")
    if url.password:
        conceal(url.password)
    return Endpoint(provider, url, model, _fixed_key(name, api_key, variables))


def key_headers(provider: Provider, key: str | None) -> dict[str, str]:
    """Return the headers that carry a key."""
    scheme = "Bearer " if provider.key_header == "Authorization" else ""
    return {provider.key_header: scheme + key} if key else {}


def validate_key(name: str, key: str) -> None:
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"The key for {name} holds a stray character: copy it again.")


def _has_key(api_key: object, variables: tuple[str, ...]) -> bool:
    given = api_key.strip() if isinstance(api_key, str) else api_key
    return bool(given) or any(map(_variable, variables))


def _fixed_key(name: str, api_key: object, variables: tuple[str, ...]) -> str | None:
    if callable(api_key):
        return None
    key = str(api_key or "").strip()  # a Model conceals the one that it is given
    if not key and (key := next(filter(None, map(_variable, variables)), "")):
        conceal(key)
    validate_key(name, key)
    return key or None


def _for_model(provider: Provider, model: str) -> Provider:
    """Return the row with the limits and the changes that apply to one model."""
    changes: Json = {"paid": bool(provider.key_variables)}
    family = model.lower()
    if publisher := _PUBLISHER.match(family):
        family = family[publisher.end() :]
    if provider.key_variables:  # a server of one's own has whatever limits it was started with
        for pattern, limits in LIMITS.items():
            if re.match(pattern, family):
                changes |= limits._asdict()
                break
    if family.startswith("gemma"):  # its chat template insists, wherever it runs
        changes["alternates"] = True
    for pattern, own_changes in (provider.models or {}).items():
        if re.match(pattern, model, re.IGNORECASE):
            changes |= own_changes
    return provider._replace(**changes)


def _parse(address: str, name: str) -> "URL":
    from yarl import URL  # slow to import

    try:
        url = URL(address.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError(f"The base_url of {name} must start with http:// or https://.")
    return url


def _host(provider: Provider, url: "URL") -> str:
    """Return the pattern of the provider's own host that the URL safely reaches, if any."""
    if url.scheme == "https" and url.is_default_port() and url.host:
        main_host = provider.base_url.removeprefix("https://").partition("/")[0]
        for pattern in (re.escape(main_host), *(provider.other_hosts or ())):
            if re.fullmatch(pattern, url.host):
                return pattern
    return ""
