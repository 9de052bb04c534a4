"""Results to pictures. Computes nothing."""
