"""What the readers of MindsEye, ND4J and DL4J files have in common."""
