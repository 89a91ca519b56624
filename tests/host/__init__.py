"""The real kernels, built with g++ and run on the CPU."""
