"""Nine of reasoning-gym's scorers evaluate the model's answer as Python. Tell data from code."""

import ast
import re

UNREADABLE = "?"
"""Takes the place of code. Each of those scorers treats it as an answer that it cannot parse."""

_CALL_EVAL = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_CALL_SYMPY = (  # whose parse_expr ends in eval
    "countdown",
    "intermediate_integration",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
)

_FUNCTIONS = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|[aA]bs|pi|Rational")
_DECIMAL = re.compile(r"(?<![\w.)])[0-9]*\.[0-9]+")


def would_run(generator: str, answer: str) -> bool:
    if generator in _CALL_EVAL:
        return _is_code(answer)
    return generator in _CALL_SYMPY and not _is_formula(answer)


def _is_code(text: str) -> bool:
    """A literal does nothing when evaluated, and neither does a syntax error."""
    try:
        ast.literal_eval(text)
    except SyntaxError:
        return False
    except (ValueError, TypeError, MemoryError, RecursionError):
        return True
    return False


def _is_formula(text: str) -> bool:
    """With no strings, attributes or other names, all that it can reach is mathematics."""
    text = _DECIMAL.sub("0", text)
    if not re.fullmatch(r"[A-Za-z0-9\s+\-*/^(),!%]*", text, re.ASCII):
        return False
    names = re.findall(r"[A-Za-z][A-Za-z0-9]*", text)
    return all(re.fullmatch(r".|C\d", name) or _FUNCTIONS.fullmatch(name) for name in names)
