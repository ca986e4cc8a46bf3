"""Deciding whether an overflow did harm, or was masked, discarded or caught by a loss scaler."""
