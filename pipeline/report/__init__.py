"""One HTML page about one or more runs."""

REPORT_FILE = "report.html"
