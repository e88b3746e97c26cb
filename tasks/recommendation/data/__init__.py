"""Reading, filtering, splitting and caching interactions."""
