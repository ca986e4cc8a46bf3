"""The instructions that copy between memories."""
