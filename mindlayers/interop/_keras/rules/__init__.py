"""The rules that turn each Keras class into our layers, a family to a file."""
