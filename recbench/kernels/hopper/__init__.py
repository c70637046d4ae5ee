"""HSTU attention for Hopper, in Gluon: warps that load through the copy engine, and warps that multiply."""
