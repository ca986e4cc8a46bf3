"""A run of an emulated program that keeps every array, so that parts of it can be run again."""
