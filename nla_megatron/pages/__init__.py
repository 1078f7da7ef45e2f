"""The HTML pages that people read. Each is one file that works offline."""
