"""What `recbench doctor` checks. It has to work in a broken environment, so nothing here imports torch."""
