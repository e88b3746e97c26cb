"""What a rank measures and reports: metrics, logs, stragglers, failures and bandwidth."""
