"""NUTS with its warm-up, and the engines that run chains."""
