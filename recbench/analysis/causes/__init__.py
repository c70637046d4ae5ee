"""What each cause costs one run, in milliseconds a step."""
