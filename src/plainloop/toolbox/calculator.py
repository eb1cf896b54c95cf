"""Arithmetic on exact fractions. The expression is parsed, and never run."""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

from plainloop.errors import ToolError
from plainloop.tools.tool import tool

MAX_CHARACTERS = 1000
MAX_BITS = 10_000  # about 3,000 digits

Number = Fraction | float


def _power(base: Number, exponent: Number) -> Number:
    whole = int(exponent)
    if whole == exponent and abs(whole) * (_bits(Fraction(base)) - 1) <= MAX_BITS:
        return base**whole
    return math.pow(base, exponent)  # it overflows at once


def _round(number: Number, digits: Number = 0) -> Number:
    """Round halves away from zero, as a shop does. Python would take them to the even digit."""
    scale = _power(Fraction(10), digits)
    whole = math.floor(abs(Fraction(str(number))) * scale + Fraction(1, 2))
    return (whole if number >= 0 else -whole) / scale


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_FROM_MATH = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "floor", "ceil")
_FUNCTIONS: dict[str, Any] = {name: getattr(math, name) for name in _FROM_MATH}
_FUNCTIONS |= {"abs": abs, "min": min, "max": max, "round": _round, "pow": _power}
_SYMBOLS = {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}  # a Chinese keyboard's
_SYMBOLS |= {ord(a): b for a, b in {"^": "**", "×": "*", "÷": "/", "−": "-", "π": "pi"}.items()}


@tool(read_only=True)
def calculate(expression: str) -> str:
    """Work out arithmetic. Use it for any sum. Fails on units, variables and division by zero.

    Args:
        expression: Numbers with + - * / ** ( ), sqrt, round, min, max, log, sin or pi, such as
            "(12.5 + 3) * 2". Write percentages as decimals.
    """
    if len(expression) > MAX_CHARACTERS:
        raise ToolError(
            f"Split the expression into parts of {MAX_CHARACTERS:,} characters or less."
        )
    source = " ".join(expression.translate(_SYMBOLS).split()).rstrip("= ")
    try:
        if re.search(r"\S% ?[-+]", source):
            raise SyntaxError  # "50% - 3" is not meant as a remainder
        value = _evaluate(ast.parse(source, mode="eval").body, source)
    except ZeroDivisionError:
        raise ToolError("It divides by zero.") from None
    except ArithmeticError:
        raise ToolError("A number in it is too large to work out.") from None
    except ValueError:
        raise ToolError("It has no real value, like sqrt(-1) or log(0).") from None
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ToolError(
            f"Use only plain numbers (1000, not 1,000), + - * / // ** ( ), a % b, pi, e and "
            f"{', '.join(_FUNCTIONS)}."
        ) from None
    if isinstance(value, float):
        return f"{value:.15g}"
    if value.denominator == 1:
        return str(value)
    digits = Context(prec=len(str(int(value))) + 15)
    return f"{digits.divide(value.numerator, value.denominator):g}"


def _evaluate(node: ast.expr, source: str) -> Number:
    value: Any
    match node:
        case ast.Constant(value=number) if type(number) is int:
            value = number
        case ast.Constant(value=float()):
            value = Decimal(ast.get_source_segment(source, node) or "")  # 0.1 as it was written
            if abs(value.adjusted()) > MAX_BITS:
                raise OverflowError
        case ast.Name(id="pi" | "e" as name):
            value = getattr(math, name)
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](_evaluate(operand, source))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left, source), _evaluate(right, source))
        case ast.Call(func=ast.Name(id=name), args=given, keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*(_evaluate(each, source) for each in given))
        case _:
            raise SyntaxError
    if _bits(exact := Fraction(value)) > MAX_BITS:  # Fraction also refuses infinity
        return float(exact)
    return value if isinstance(value, float) else exact


def _bits(number: Fraction) -> int:
    return max(abs(number.numerator), number.denominator).bit_length()
