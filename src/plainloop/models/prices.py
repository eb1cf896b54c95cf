"""What a model costs and how much it can read, from genai-prices or from our own list."""

import functools
from datetime import UTC, datetime
from typing import Any, NamedTuple

from plainloop.messages import Rate

CNY_PER_USD = 7.0


class Listing(NamedTuple):
    rates: tuple[Rate, ...] = ()
    context_window: int | None = None


def _yuan(window: int, *tiers: tuple[int, float, float, float]) -> Listing:
    """Each tier is (above this many input tokens, input, output, cache read) in CNY a million."""
    usd = 1 / CNY_PER_USD
    rates = (Rate(i * usd, o * usd, cached * usd, above=above) for above, i, o, cached in tiers)
    return Listing(tuple(rates), window)


# genai-prices lacks these. Mainland list prices as of 2027-01, at the thinking mode's rate.
OWN_LIST = {
    "qwen:qwen-flash": _yuan(
        1_000_000, (0, 0.2, 1.5, 0.1), (128_000, 0.6, 6, 0.2), (256_000, 1.2, 12, 0.3)
    ),
    "qwen:qwen-plus": _yuan(
        1_000_000, (0, 0.8, 8, 0.2), (128_000, 2.4, 24, 0.5), (256_000, 4.8, 64, 1)
    ),
}


def look_up(provider: str, price_list: str, model: str) -> Listing:
    """As of now, since some prices change with the hour."""
    if own := OWN_LIST.get(f"{provider}:{model}"):
        return own
    if not price_list or not (found := _find(price_list, model)):
        return Listing()
    prices = found.get_prices(datetime.now(UTC))
    kinds = [prices.input_mtok, prices.output_mtok, prices.cache_read_mtok, prices.cache_write_mtok]
    if None in kinds[:2]:
        return Listing((), found.context_window)
    starts = sorted({0} | {tier.start for kind in kinds for tier in getattr(kind, "tiers", ())})
    rates = (Rate(*(_at(kind, start) for kind in kinds), above=start) for start in starts)  # type: ignore[misc]
    return Listing(tuple(rates), found.context_window)


@functools.cache
def _find(price_list: str, model: str) -> Any:
    from genai_prices.data_snapshot import get_snapshot  # slow to import

    try:
        return get_snapshot().find_provider_model(model, None, price_list, None)[1]
    except LookupError:
        return None


def _at(price: Any, start: int) -> Any:
    if hasattr(price, "tiers"):
        return float([price.base, *(t.price for t in price.tiers if t.start <= start)][-1])
    return None if price is None else float(price)
