"""A report's files, read back."""

import csv
import html
import re
from pathlib import Path


def table(folder, name):
    with Path(folder, "tables", f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def page(folder):
    return html.unescape(Path(folder, "report.html").read_text(encoding="utf-8"))


def alerts(folder):
    return re.findall(r'role="alert">(.*?)</p>', page(folder))
