"""What the models share: their base classes, their settings, and the catalogue they read."""
