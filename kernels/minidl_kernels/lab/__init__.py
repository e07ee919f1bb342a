"""The kernel lab: one layer, computed by a ladder of kernels from naive to fast."""
