"""What a kernel measures beside its result, and how reports, dumps and the overflow flag get it."""
