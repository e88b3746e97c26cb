"""The base classes that the models share."""
