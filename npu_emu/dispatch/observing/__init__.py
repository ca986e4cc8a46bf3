"""What a kernel measures beside its result, and how that reaches reports, dumps and the flag."""
