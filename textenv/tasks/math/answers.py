"""Finds the one number that a text gives as its answer, so that naming several never raises the odds."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from textenv.errors import InputError
from textenv.scorers.text import Text, as_text

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus straight after a word or a bracket is a hyphen or a subtraction.
_NUMBER = re.compile(rf"((?<![\w)])-)?({_UNSIGNED})(?:/({_UNSIGNED}))?")
# All that stands between the numbers of a list, or of a sum that was not worked out.
_JOINT = re.compile(r"(?:[\s,;|&+*/^x\u00d7\u00f7-]|\b(?:or|and|to|maybe)\b|\\times|\\cdot|\\div)*|[.e]")
_MARK = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}|####(?=[^\w\n]*\d)([^#\n]*)")
_SAID = re.compile(r"\banswer(?: is:?|:)[\s*]*", re.IGNORECASE)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_NOISE = re.compile(r"\\?[$\u00a3\u20ac]|\\[,!]")


def final_answer(text: str) -> Fraction | None:
    """The number in the last `####` or `\\boxed{}`, else after the last "answer is", else the last one."""
    text = _FRACTION.sub(r"\1/\2", _NOISE.sub("", text)).replace("{,}", ",").replace("\u2212", "-")
    if marks := list(_MARK.finditer(text)):
        numbers = list(_NUMBER.finditer((marks[-1][1] or marks[-1][2] or "").rpartition("=")[2]))
        return _value(numbers[0]) if len(numbers) == 1 else None
    numbers = list(_NUMBER.finditer(text))
    after_said = {said.end() for said in _SAID.finditer(text)}
    stated = [index for index, number in enumerate(numbers) if number.start() in after_said]
    for index in [*stated[-1:], len(numbers) - 1] if numbers else []:
        if not (_joined(numbers, index - 1) or _joined(numbers, index)):
            return _value(numbers[index])
    return None


def expected_answer(answer: object, where: str = "An answer") -> Fraction:
    """Of a number, or of a worked solution."""
    if isinstance(answer, int | float) and not isinstance(answer, bool) and math.isfinite(answer):
        return Fraction(str(answer))
    if isinstance(answer, str) and (value := final_answer(answer)) is not None:
        return value
    raise InputError(f"{where} must be a number, or a text that ends in '#### number', not {answer!r:.80}.")


def correct(completions: Sequence[Text], answer: Sequence[object]) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(final_answer(as_text(text)) == expected_answer(expected)) for text, expected in pairs]


def _joined(numbers: Sequence[re.Match[str]], index: int) -> bool:
    """Whether a number and the next are parts of one list or expression."""
    if not 0 <= index < len(numbers) - 1:
        return False
    first, second = numbers[index : index + 2]
    between = first.string[first.end() : second.start()]
    repeated_below = "\n" in between and first[0] == second[0]
    return bool(_JOINT.fullmatch(between)) and not repeated_below


def _value(number: re.Match[str]) -> Fraction | None:
    # Decimal, unlike int, reads any number of digits.
    top, bottom = (Fraction(Decimal((part or "1").replace(",", ""))) for part in number.group(2, 3))
    return (-top if number[1] else top) / bottom if bottom else None
