"""`maialens verify`: checks that a model gives the right numbers on the user's own machine."""
