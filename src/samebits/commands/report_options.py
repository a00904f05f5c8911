"""The formats in which `diff` and `check` report."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from rich.text import Text

from samebits.errors import SamebitsError, say
from samebits.reports.document import Document, as_json
from samebits.reports.text import show

if TYPE_CHECKING:
    from samebits.analysis.report import Report
    from samebits.experiments.check_outcome import Check


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("report")
    printed = group.add_mutually_exclusive_group()
    printed.add_argument("--json", action="store_true", help="print JSON only")
    printed.add_argument("--markdown", action="store_true", help="print a short report for an issue tracker")
    group.add_argument("--html", metavar="FILE", type=_page_path, help="also write a self-contained page with a chart")


def deliver_report(
    options: argparse.Namespace, subject: "Report | Check", text: Text, document: Document, everything: bool = False
) -> None:
    """Prints the report in the chosen format, then writes the page if one was asked for."""
    if options.json:
        print(as_json(document))
    elif options.markdown:
        from samebits.reports.markdown import report_markdown

        encoding = sys.stdout.encoding or "utf-8"
        print(report_markdown(subject, everything).encode(encoding, "backslashreplace").decode(encoding), end="")
    else:
        show(text)
    if options.html is not None:
        from samebits.reports.html import report_html

        page = report_html(subject, everything)
        try:
            with open(options.html, "w", encoding="utf-8") as file:
                file.write(page)
        except OSError as error:
            raise SamebitsError(f"cannot write {options.html}: {error.strerror}. Choose another place.") from None
        sys.stdout.flush()
        say(f"wrote {options.html}")


def _page_path(path: str) -> str:
    """Checked before the work starts. With FILE forgotten, the next word is a recording or the program itself."""
    if not path or os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{path!r} is not a file's name. Give one, such as report.html.")
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        raise argparse.ArgumentTypeError(f"there is no folder {folder}. Make it, or choose another place.")
    if os.path.isfile(path) and os.path.getsize(path) and not path.lower().endswith((".html", ".htm")):
        raise argparse.ArgumentTypeError(f"{path} exists and is not an .html file. Give a name such as report.html.")
    return path
