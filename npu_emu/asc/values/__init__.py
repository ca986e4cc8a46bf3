"""Plain data that needs no core: element types, enumerations, scalars and parameter records."""
