"""Speed: `python -m support.bench`."""
