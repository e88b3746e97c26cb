"""What a search or a comparison shows: messages, tables and plots."""
