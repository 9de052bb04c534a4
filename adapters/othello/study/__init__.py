"""The experiments of the two Othello-GPT papers, a file each, and their report."""
