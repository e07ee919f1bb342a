"""Record a forward pass, turn it into steps, and check that they hold for other inputs."""
