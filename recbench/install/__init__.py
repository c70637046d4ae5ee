"""Whether recbench can run here: what is installed, which build of FBGEMM is used, and `recbench doctor`'s checks."""
