"""The frozen models: downloading and loading them, making them fast, and the tiny one."""
