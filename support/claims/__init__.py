"""The papers' claims, put to the test: `python -m support.claims`."""
