"""Reports with a row and a verdict for each operator."""
