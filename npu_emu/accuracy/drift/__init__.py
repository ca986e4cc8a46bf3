"""`ne.drift`: how far a program on the chip is from another side, and which module adds most."""
