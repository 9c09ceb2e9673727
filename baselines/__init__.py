"""The rivals, references and ablations, each on the loop in continual.py."""
