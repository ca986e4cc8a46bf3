"""Mixtures of experts: routing tokens, and the grouped matmul with its helpers."""
