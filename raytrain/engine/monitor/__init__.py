"""What a rank measures and reports: metrics, logs, data waits, stragglers and failures."""
