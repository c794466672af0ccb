"""Accuracy experiments, one module each. Each has ``main(argv)``."""
