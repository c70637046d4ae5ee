"""PerfCallback, and the clocks and probes that it reads."""
