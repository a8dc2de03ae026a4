"""Evaluates the `when` condition of a conda dependency (CEP 43) without a solver."""

import re
from collections import deque
from collections.abc import Callable

# An operator, a parenthesis, or a match spec with its optional brackets.
_TOKEN = re.compile(r"[()]|[^\s()\[]+(?:\[[^\]]*\])?")
_MAX_TOKEN_COUNT = 100

type SpecEvaluator = Callable[[str], bool | None]


def evaluate_condition(condition: str, evaluate_spec: SpecEvaluator) -> bool | None:
    """Return the value of `condition`, or None if it depends on a spec that evaluates to None."""
    tokens = deque(_TOKEN.findall(condition))
    return _parse_operands(tokens, "or", evaluate_spec) if len(tokens) < _MAX_TOKEN_COUNT else None


def _parse_operands(tokens: deque[str], operator: str, evaluate_spec: SpecEvaluator) -> bool | None:
    values = []
    while True:
        if operator == "or":
            values.append(_parse_operands(tokens, "and", evaluate_spec))
        else:
            values.append(_parse_term(tokens, evaluate_spec))
        if not tokens or tokens[0] != operator:
            break
        tokens.popleft()
    deciding_value = operator == "or"
    return (
        deciding_value
        if deciding_value in values
        else None
        if None in values
        else not deciding_value
    )


def _parse_term(tokens: deque[str], evaluate_spec: SpecEvaluator) -> bool | None:
    if not tokens:
        return None
    if (token := tokens.popleft()) != "(":
        return evaluate_spec(token)
    value = _parse_operands(tokens, "or", evaluate_spec)
    if tokens:
        tokens.popleft()
    return value
