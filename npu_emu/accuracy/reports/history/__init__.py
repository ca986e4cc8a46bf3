"""What a report knows of a run besides its rows: settings, scales, headrooms and memory."""
