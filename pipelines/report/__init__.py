"""The report: figures, videos, tables and the HTML page."""
