"""Arguments in, text out. A command imports what is heavy only when it runs."""
