"""The peers and the true counts that the counting benchmarks are held to."""
