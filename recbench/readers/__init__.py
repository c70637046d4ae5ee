"""Users' data files, as arrays. Nothing here imports torch."""
