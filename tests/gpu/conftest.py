import os

from tests.gpu.launcher import MARK

# These need a card in their own process. test_emulated.py starts one.
collect_ignore = [] if MARK in os.environ else ["card"]
