"""What a model costs, and whether it is retired: from our own list, or from genai-prices."""

import functools
import re
from datetime import UTC, datetime
from typing import Any

from plainloop.messages import Json, Rate
from plainloop.models.formats.endpoint import Endpoint

# A paid provider's unlisted model is held to the default ceiling at this price.
ASSUMED_RATE = Rate(10, 50)

_SNAPSHOT = re.compile(r"(-(latest|preview|exp|\d{3,}|\d\d-\d\d+))+$")
_STANDARD_TIERS = (None, "auto", "default", "flex", "standard_only")
_US_ONLY_FACTOR = 1.1  # of inference_geo="us"


def listed_window(endpoint: Endpoint) -> int | None:
    """Return the context window that genai-prices lists."""
    window: int | None = getattr(_entry(endpoint), "context_window", None)
    return window


def retirement(endpoint: Endpoint) -> str | None:
    """Return a sentence about a model that is retired or listed to go, or else None."""
    own = _own_lists().get(endpoint.provider.price_list.removesuffix("-intl"), {})
    for pattern, (day, successor) in own.get("retired", {}).items():
        if re.fullmatch(pattern, endpoint.model.lower()):
            return f"{endpoint.model} is listed as retired from {day}: use {successor}."
    if getattr(_entry(endpoint), "deprecated", False):
        return f"{endpoint.model} is listed as deprecated: use a newer model."
    return None


def listed_rates(endpoint: Endpoint, options: Json, *, thinks: bool) -> tuple[Rate, ...]:
    """Return the rates as of now, since some change with the hour. Empty if they are unknown."""
    faster = options.get("service_tier") not in _STANDARD_TIERS or options.get("speed") == "fast"
    if faster or options.get("models"):  # with "models", OpenRouter may answer with any of them
        return ()
    if endpoint.provider.price_list == "free":
        return (Rate(0, 0),)
    found = _own_rates(endpoint, thinks) or _genai_rates(endpoint)
    if options.get("inference_geo") == "us":
        return tuple(_times(rate, _US_ONLY_FACTOR) for rate in found)
    return found


def _times(rate: Rate, factor: float) -> Rate:
    return rate.replace(
        input=rate.input * factor,
        output=rate.output * factor,
        cache_read=rate.cache_read and rate.cache_read * factor,
        cache_write=rate.cache_write and rate.cache_write * factor,
    )


def _own_rates(endpoint: Endpoint, thinks: bool) -> tuple[Rate, ...]:
    price_list = endpoint.provider.price_list
    own = _own_lists().get(price_list, {}) if price_list else {}
    for pattern, tiers in own.get("models", {}).items():
        if re.fullmatch(pattern, endpoint.model.lower()):
            usd = 1 / own["per_dollar"]
            return tuple(
                Rate(read * usd, out[-1 if thinks else 0] * usd, cached * usd, above=above * 1000)
                for above, read, cached, *out in tiers
            )
    return ()


def _genai_rates(endpoint: Endpoint) -> tuple[Rate, ...]:
    entry = _entry(endpoint)
    if not entry:
        return ()
    prices = entry.get_prices(datetime.now(UTC))
    kinds = [prices.input_mtok, prices.output_mtok, prices.cache_read_mtok, prices.cache_write_mtok]
    if kinds[1] is None and "embed" in entry.id:  # it writes no tokens
        kinds[1] = 0
    if None in kinds[:2]:
        return ()
    starts = {0} | {tier.start for kind in kinds for tier in getattr(kind, "tiers", ())}
    tiers = []
    for start in sorted(starts):
        read, written, cache_read, cache_write = (_price_at(kind, start) for kind in kinds)
        tiers.append(Rate(read, written, cache_read, cache_write, above=start))
    return tuple(tiers)


def _price_at(price: Any, start: int) -> Any:
    if hasattr(price, "tiers"):
        return float([price.base, *(t.price for t in price.tiers if t.start <= start)][-1])
    return None if price is None else float(price)


@functools.cache
def _own_lists() -> Json:
    import tomllib
    from importlib.resources import files

    return tomllib.loads(files("plainloop.models").joinpath("prices.toml").read_text("utf-8"))


def _entry(endpoint: Endpoint) -> Any:
    """Return the model's entry in genai-prices, or None."""
    price_list, model = endpoint.provider.price_list, endpoint.model.lower()
    if price_list in ("", "free"):
        return None
    if price_list == "google":
        model = model.removeprefix("models/").removeprefix("google/")
    return _find(price_list, model)


@functools.cache
def _find(price_list: str, model: str) -> Any:
    from genai_prices.data_snapshot import get_snapshot  # slow to import

    try:
        found = get_snapshot().find_provider_model(model, None, price_list, None)[1]
    except LookupError:
        return None
    # It matches some names by their start alone, which would price "x-nano-pro" as "x-nano".
    stem = _SNAPSHOT.sub("", model)
    exact = found.id.lower() in (model, stem) or not found.is_match(model + "~")
    return found if exact or (found.is_match(stem) and not found.is_match(stem[:-1])) else None
