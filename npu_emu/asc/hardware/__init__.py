"""A core, its pipes and its memories, with the records from which the sanitiser finds faults."""
