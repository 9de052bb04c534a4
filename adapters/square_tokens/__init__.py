"""What Maia-3 and Leela share: a post-norm transformer whose 64 tokens are the squares.

1. Each square's inputs are embedded.
2. In each block, a geometric bias that is computed from the whole board joins the attention scores.
3. A move's logit is the product of a vector at its from-square and one at its to-square.
"""
