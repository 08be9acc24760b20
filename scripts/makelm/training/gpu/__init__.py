"""What only GPUs need: a usable driver, the choice of kernels, compiling, and fitting in memory."""
