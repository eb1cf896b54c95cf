"""What a model costs, from our own list or from genai-prices.

The context windows of genai-prices are not used. Some are out of date, and one that is too small
would refuse a prompt that fits, while a provider's refusal is free and leads to compaction.
"""

import functools
import re
from datetime import UTC, datetime
from typing import Any

from plainloop.messages import Json, Rate
from plainloop.models.wire import Wire

_SNAPSHOT = re.compile(r"(-(latest|preview|exp|\d{3,}|\d\d-\d\d+))+$")


def rates(wire: Wire, given: tuple[Rate, ...] | None) -> tuple[Rate, ...]:
    """As of now, since some prices change with the hour. Empty if the price is unknown."""
    options, factor = wire.options, wire.provider.cache_write
    dearer = options.get("service_tier") not in (None, "auto", "default", "flex", "standard_only")
    # With "models", OpenRouter may answer with any of them.
    if not given and (dearer or options.get("speed") == "fast" or options.get("models")):
        return ()
    found = given or _listed(wire.provider.price_list, wire.model.lower(), wire.thinks)
    if options.get("cache_control", {}).get("ttl") == "1h":
        return tuple(r.replace(cache_write=max(r.cache_write or 0, r.input * 2)) for r in found)
    if given and given[0].cache_write is None and factor != 1:
        return (given[0].replace(cache_write=given[0].input * factor),)
    return found


def _listed(price_list: str, model: str, thinks: bool) -> tuple[Rate, ...]:
    if price_list in ("", "free"):
        return (Rate(0, 0),) if price_list else ()
    own = _own_lists().get(price_list, {})
    for name, tiers in own.get("models", {}).items():
        if re.fullmatch(name, model):
            usd = 1 / own["per_dollar"]
            return tuple(
                Rate(read * usd, out[-1 if thinks else 0] * usd, cached * usd, above=above * 1000)
                for above, read, cached, *out in tiers
            )
    if not (found := _find(price_list, model.removeprefix("models/"))):
        return ()
    prices = found.get_prices(datetime.now(UTC))
    kinds = [prices.input_mtok, prices.output_mtok, prices.cache_read_mtok, prices.cache_write_mtok]
    if None in kinds[:2]:
        return ()
    starts = sorted({0} | {tier.start for kind in kinds for tier in getattr(kind, "tiers", ())})
    return tuple(Rate(*(_at(kind, start) for kind in kinds), above=start) for start in starts)  # type: ignore[misc]


@functools.cache
def _own_lists() -> Json:
    import tomllib
    from importlib.resources import files

    return tomllib.loads(files("plainloop.models").joinpath("prices.toml").read_text("utf-8"))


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


def _at(price: Any, start: int) -> Any:
    if hasattr(price, "tiers"):
        return float([price.base, *(t.price for t in price.tiers if t.start <= start)][-1])
    return None if price is None else float(price)
