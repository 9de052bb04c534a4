"""Other networks behind the interface of maialens."""
