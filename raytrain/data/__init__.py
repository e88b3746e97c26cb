"""Reading users' files and writing predictions: what the tasks share."""
