"""The kernel lab: one convolution, computed by a ladder of kernels from naive to fast."""
