"""A report as a web page, and in a notebook."""
