"""Keep text as text when a spreadsheet opens a CSV file that we wrote."""

import re

# Digits, separators and symbols hold no function, cell reference or second operand.
_NUMBER = re.compile(r"-|[-+][$€£¥₹]?[.,]?\d[\d.,'’ \xa0\u202f]*([eE][-+]?\d+)? ?[%$€£¥₹]?")


def as_text(cell: str) -> str:
    """``cell``, behind an apostrophe if a spreadsheet would run it. Signed numbers stay numbers."""
    if cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell.strip()):
        return f"'{cell}"
    return cell
