"""快递查询。Parcel tracking, with instructions in three parts.

    plainloop run examples/parcel.py "帮我查一下 SF1234567890 到哪了"
    plainloop run examples/parcel.py "Where is parcel YT0000000000?"

The embedded model tracks the right number and reports an unknown one as unknown. To the Chinese
goal it replies in English, with the raw result.
"""

from plainloop import Agent, Instructions, ToolError, tool

PARCELS = {
    "SF1234567890": {"status": "in transit", "location": "Hangzhou", "days_left": 1},
    "YT9876543210": {"status": "delivered", "location": "Chengdu, parcel locker 12"},
}


@tool(read_only=True)
def track_parcel(number: str) -> dict:
    """Get a parcel's status and location. Use it when asked about one. Fails on an unknown number.

    Args:
        number: The tracking number: two letters and ten digits.
    """
    if number.upper() not in PARCELS:
        raise ToolError(f"The tracking number {number} is unknown.")
    return PARCELS[number.upper()]


agent = Agent(
    name="parcel",
    instructions=Instructions(
        role="你是快递查询助手，帮用户弄清包裹到了哪里。",
        rules="工作方式：先用 track_parcel 查询，再用用户的语言简短作答。没有单号就先问单号。",
        red_lines="红线：不编造物流信息；单号查不到就如实说查不到；同一个单号不重复查询。",
    ),
    tools=[track_parcel],
    max_steps=4,
)
