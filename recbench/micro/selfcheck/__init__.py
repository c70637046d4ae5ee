"""Measures recbench itself: what recording and Lightning cost, how long `compare` takes, and how often it is wrong."""
