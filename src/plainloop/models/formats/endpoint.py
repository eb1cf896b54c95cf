"""What is known of a server: a row of the provider table, and a model's address there."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from plainloop.messages import Json

if TYPE_CHECKING:
    from yarl import URL


class Provider(NamedTuple):
    """One provider, as it is for one model. The defaults fit any Chat Completions server."""

    base_url: str = ""
    key_variables: tuple[str, ...] = ()  # none: it needs no key
    price_list: str = ""  # in prices.toml or genai-prices, or "free"
    wire: Literal["chat", "responses", "messages"] = "chat"
    key_header: str = "Authorization"
    # Patterns for its other hosts, to which its key may go too; each with its price list.
    other_hosts: dict[str, str] | None = None
    # Where each customer has an address of their own: what builds it, and from which variable.
    find_url: Callable[[], str] | None = None
    url_variable: str = ""
    root: str = ""  # the path that an address without one gets
    models: dict[str, Json] | None = None  # changes to the row, by the start of a model's name
    paid: bool = False  # set by `resolve`

    # Limits
    context_window: int | None = None
    output_limit: int | None = None  # the most that the model can write in one reply
    reasons: bool = False  # it thinks by default, and so needs more room for a reply
    obeys_cap: bool = True
    cap: str = "max_tokens"  # the name under which Chat obeys the output cap
    thinking_cap: str = ""  # the name of a second cap, where the first leaves reasoning out
    thinks: bool = False  # the default of its enable_thinking switch
    stream_to_think: bool = False
    reasoning_apart: bool = False  # its count of output tokens leaves reasoning out

    # Caching
    cache_write: float = 1  # times the input price
    asks_for_cache: bool = False  # it caches only when asked
    cache_key: bool = False  # it takes prompt_cache_key
    instructions_in_input: bool = False  # in Responses, it caches instructions only there

    # Request fields
    keep_alive: bool = True  # False: it drops a connection after a stream, without saying so
    tool_choice: bool = True  # it accepts tool_choice: "none"
    parallel_default: bool | None = True  # of parallel_tool_calls; None: it has no such switch
    stream_usage: bool = True  # it accepts stream_options
    sampling: bool = True  # it accepts temperature, top_p and top_k
    json_mode: Literal["schema", "object", ""] = "schema"
    json_with_tools: bool = False  # elsewhere a constrained reply is refused, or cannot call

    # Tools
    simple_schemas: bool = False  # every schema has one type, or is a plain union
    bare_schemas: bool = False  # and has no reference, and no rule but its shape
    plain_names: bool = False  # a tool's name starts with a letter
    plain_keys: bool = False  # a parameter's name is short, and in ASCII
    call_id: str = ""  # the pattern of the ids that it accepts

    # Conversations
    images: bool = True
    pdf: Literal["file", "image_url", "document_url", ""] = "file"  # its part in Chat; "": none
    system_role: bool = True
    alternates: bool = False  # the user speaks first, and no role speaks twice in a row
    user_after_tool: bool = True  # a user message may follow a tool's result
    think_tag: str = "think"  # the tag around a thought at the start of a reply's text
    takes_reasoning: bool = True  # in Chat, it accepts the reasoning that it has sent
    needs_reasoning: str | None = None  # the reasoning_content of a turn that it did not make
    needs_signature: str = ""  # the signature of a call that it did not make


class Endpoint(NamedTuple):
    provider: Provider
    url: "URL"  # the base, without a format's path
    model: str  # without the provider's prefix
    key: str | None

    def __repr__(self) -> str:
        return f"Endpoint({self.model!r} at {self.url.origin()})"
