"""The glue to CuPy: compiling and launching kernels, uploads, and CUDA graphs."""
