"""`python tune/search.py [SEARCH] [KEY=VALUE ...]`, the same as `conceptry search`."""

import os
import sys

if __name__ == "__main__":
    # A new process, in which this package's modules do not pass for top-level ones.
    os.execv(sys.executable, [sys.executable, "-Pm", "conceptry", "search", *sys.argv[1:]])
