"""Users' text in the CSV files that we write."""


def as_text_cell(text: str) -> str:
    """With a leading apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text
