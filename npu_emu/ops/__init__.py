"""The operators, each defined once for every front end."""
