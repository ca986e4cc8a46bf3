"""Measuring a program's final result: its error, its rounding band, and what needs float32."""
