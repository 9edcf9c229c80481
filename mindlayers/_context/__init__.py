"""What is in force for the running thread or task, and the blocks that change it."""
