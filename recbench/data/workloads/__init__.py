"""The shapes of logs, and the distributions that reproduce them. Nothing here imports torch."""
