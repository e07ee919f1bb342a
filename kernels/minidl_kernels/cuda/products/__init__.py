"""Matrix products and convolutions: the kernels whose speed is limited by arithmetic."""
