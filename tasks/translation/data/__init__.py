"""Reading, encoding and caching parallel text."""
