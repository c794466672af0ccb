"""Self-contained HTML reports on the results of a command."""
