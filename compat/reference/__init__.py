"""Each kernel in its plainest NumPy. These are the oracle for every back end."""
