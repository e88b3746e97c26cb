"""From YAML and `key=value` to a configured task."""
