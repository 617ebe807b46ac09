"""Keep text as text when a spreadsheet opens a CSV file that we wrote."""


def as_text(cell: str) -> str:
    """``cell``, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
