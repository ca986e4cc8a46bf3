"""pyasc's types, enumerations, scalars and parameter records."""
