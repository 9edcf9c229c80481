import os

from tests.gpu.launcher import MARK

# The tests in card/ need a card in their own process, which test_emulated.py starts.
collect_ignore = ["test_emulated.py"] if MARK in os.environ else ["card"]
