"""Whether recbench can run here: which build of FBGEMM is used, and the checks of `recbench doctor`."""
