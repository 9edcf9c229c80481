"""Settings that belong to the running thread or task, and the blocks that change them."""
