"""What tasks share for reading and caching data."""
