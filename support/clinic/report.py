"""predict.py --report."""
