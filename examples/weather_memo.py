"""查天气，记备忘。Weather and a memo, with a preferred city that is kept between runs.

    plainloop run examples/weather_memo.py "北京今天适合跑步吗？如果适合，帮我记到备忘录里。"
    plainloop run examples/weather_memo.py:sample \\
        "Compare Beijing and Shanghai, and make a memo if they differ by more than 5 degrees"

The weather is from Open-Meteo. With no network the agent says so; `:sample` uses made-up weather.

On the embedded model, the Chinese goal gets the weather, in English, and no memo. The English one
gets both cities and one memo, which the model writes before it has seen the temperatures.
"""

from plainloop import Agent, Context, Memory, ToolError, tool, toolbox

memory = Memory()
SAMPLE = {"beijing": 18, "北京": 18, "shanghai": 26, "上海": 26}


@tool(read_only=True)
def preferred_city(context: Context) -> str:
    """Get the user's preferred city. Use it when they name none. Fails if none is saved."""
    for fact in memory.facts(user=context.user):
        if fact.key == "city":
            return fact.text
    raise ToolError("No city is saved. Ask the user for one.")


@tool(repeatable=True)
def save_city(city: str, context: Context) -> str:
    """Save the user's preferred city. Use it when they say which it is. Fails on an empty name.

    Args:
        city: The city's name, such as "北京".
    """
    return memory.remember(f"Preferred city: {city}", user=context.user, key="city")[0].text


@tool(name="get_weather", read_only=True)
def sample_weather(city: str) -> dict:
    """Get a city's weather. Use it for any weather question. Fails but for Beijing and Shanghai.

    Args:
        city: One city's name, such as "北京" or "Shanghai".
    """
    if city.lower() not in SAMPLE:
        raise ToolError(f"There is no sample weather for {city}.")
    return {"sky": "clear", "temperature_c": SAMPLE[city.lower()], "source": "sample, not real"}


def build(weather):
    return Agent(
        name="weather",
        instructions="You answer weather questions. Look the weather up first. Add one memo, "
        "and only if the user's condition for it holds.",
        tools=[weather, toolbox.memo(), preferred_city, save_city],
        max_steps=8,
    )


agent = build(toolbox.weather())
sample = build(sample_weather)
