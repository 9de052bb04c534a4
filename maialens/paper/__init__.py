"""The experiments of "Understanding Skill Adaptation in Transformers Using Sparse Autoencoders"."""
