"""What the terminal shows: progress, leaderboards, tables and JSON."""
