"""What a rank measures and reports: metrics, stragglers, failures and bandwidth."""
