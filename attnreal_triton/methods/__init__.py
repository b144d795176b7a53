"""One file or folder per method: its settings and its formula."""
