"""The report that `diff` and `compare` return, which shows itself at a prompt and in a notebook."""

from samebits.analysis.report import Report


class ShownReport(Report):
    """The layouts load on first use, since rich and Jinja are slow to import and JSON needs neither."""

    def __repr__(self) -> str:
        from samebits.reports.terminal import report_text

        return report_text(self).plain

    def _repr_html_(self) -> str:
        from samebits.reports.html import notebook_html

        return notebook_html(self)
