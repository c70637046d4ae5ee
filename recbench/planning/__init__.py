"""What a config would need on GPUs that are not there. Every figure from here is an estimate."""
