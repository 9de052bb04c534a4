"""What does Maia-1900 have that Maia-1100 lacks? A study of the nine released Maia-1 networks."""
