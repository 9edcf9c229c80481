"""The host's cores: one pool of threads, and limits on those of BLAS."""
