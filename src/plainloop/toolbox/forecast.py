"""Weather data by Open-Meteo.com (CC BY 4.0), whose keyless service is non-commercial."""

import asyncio
from typing import Any

from plainloop.errors import ToolError, Transient
from plainloop.messages import Json
from plainloop.tools.tool import Tool, tool

_CONDITIONS = {
    "clear": (0,), "mostly clear": (1,), "partly cloudy": (2,), "overcast": (3,), "fog": (45, 48),
    "drizzle": (51, 53, 55), "freezing drizzle": (56, 57), "light rain": (61,), "rain": (63,),
    "heavy rain": (65,), "freezing rain": (66, 67), "snow": (71, 73, 77), "heavy snow": (75,),
    "showers": (80, 81), "violent showers": (82,), "snow showers": (85, 86), "thunderstorm": (95,),
    "thunderstorm with hail": (96, 99),
}  # fmt: skip
_WORDS = {code: words for words, codes in _CONDITIONS.items() for code in codes}
# Open-Meteo's names, and those that the model sees.
_NOW = {"weather_code": "sky", "temperature_2m": "temperature_c", "wind_speed_10m": "wind_kmh"}
_DAILY = {
    "weather_code": "sky",
    "temperature_2m_min": "low_c",
    "temperature_2m_max": "high_c",
    "precipitation_probability_max": "rain_chance_percent",
}


def weather(
    *,
    geocoding_url: str = "https://geocoding-api.open-meteo.com",
    forecast_url: str = "https://api.open-meteo.com",
) -> Tool:
    """Make `get_weather`, which asks Open-Meteo, or servers of its shape at these base URLs."""

    async def get_weather(city: str, country: str = "", days: int = 3) -> Json:
        """Get a city's weather. Use it for now or later. Fails on an unknown city or offline.

        Args:
            city: One city's name alone, such as "北京" or "Paris".
            country: A two-letter code such as "US", only if the name is ambiguous.
            days: How many days to forecast, from today: 1 to 16.
        """
        if not (0 < len(city.strip()) <= 60 and len(country) in (0, 2) and 1 <= days <= 16):
            raise ToolError("Give one city, a two-letter country code or none, and 1 to 16 days.")
        place = await _locate(geocoding_url, city.strip(), country.upper())
        query = {"latitude": place["latitude"], "longitude": place["longitude"], "timezone": "auto"}
        query |= {"current": ",".join(_NOW), "daily": ",".join(_DAILY), "forecast_days": days}
        reply = await _get(forecast_url, "v1/forecast", query)
        daily = reply["daily"]
        rows = [dict(zip(daily, row, strict=True)) for row in zip(*daily.values(), strict=True)]
        names = (place.get(key) for key in ("name", "admin1", "country"))
        return {
            "place": ", ".join(dict.fromkeys(filter(None, names))),
            "now": _renamed(reply["current"], _NOW),
            "days": [{"date": row["time"]} | _renamed(row, _DAILY) for row in rows],
            "source": "Open-Meteo.com",
        }

    # It sends only a short name, to a host that the author chose and an outsider cannot.
    return tool(get_weather, read_only=True)


async def _locate(base_url: str, city: str, country: str) -> Json:
    chinese = any("一" <= character <= "鿿" for character in city)
    # A city is listed either with or without 市, and the other form may be a village's name.
    names = [city.removesuffix("市"), city.removesuffix("市") + "市"] if chinese else [city]
    query = {"language": "zh" if chinese else "en"} | ({"countryCode": country} if country else {})
    asked = (_get(base_url, "v1/search", query | {"name": name}) for name in names)
    places: list[Json] = [p for r in await asyncio.gather(*asked) for p in r.get("results", [])]
    if not places:
        raise ToolError(f"No place is called {city}. Try the city's name alone, or in English.")

    def weight(place: Json) -> int:
        """Favour an exact name, so that Bath wins against the larger Bathinda."""
        exact = place["name"].casefold() in map(str.casefold, names)
        return int(place.get("population") or 0) * (20 if exact else 1) + exact

    return max(places, key=weight)


async def _get(base_url: str, path: str, query: Json) -> Any:
    import aiohttp  # it is slow to import
    from yarl import URL

    from plainloop._util.http import connector_for, proxy_for

    url = URL(base_url) / path
    connector, proxy = connector_for(proxy_for(url))
    async with aiohttp.ClientSession(connector=connector, proxy=proxy) as session:
        try:
            async with asyncio.timeout(15), session.get(url, params=query) as response:
                if response.ok:
                    return await response.json()
        except Exception:  # those of a SOCKS proxy share no base with the client's
            raise ToolError(
                f"The weather service at {url.host} cannot be reached: there may be no network. "
                "Tell the user so, and do not guess the weather."
            ) from None
    if response.status == 429 or response.status >= 500:
        raise Transient(f"The weather service is busy (HTTP {response.status}).")
    raise ToolError(f"The weather service refused the request (HTTP {response.status}).")


def _renamed(values: Json, names: dict[str, str]) -> Json:
    values = values | {"weather_code": _WORDS.get(values.get("weather_code", -1), "unknown")}
    return {new: values.get(old) for old, new in names.items()}
