from phsic_kernels.encoders.word_vectors import StoredVectors

__all__ = ["StoredVectors"]  # MOVING
