"""Where two runs of one script part: a trace of each run, their comparison, and its words."""
