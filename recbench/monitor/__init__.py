"""`Recorder`, the probes and the profiler that it reads, and `PerfCallback`."""
