"""Reading each kind of data."""
