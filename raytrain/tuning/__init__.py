"""Running a search on Ray Tune."""
