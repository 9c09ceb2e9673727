"""Around the loop: finding tasks and methods, the run folder, resuming, comparing, reporting."""
