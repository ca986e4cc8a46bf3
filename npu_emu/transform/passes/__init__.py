"""The passes that rewrite a graph, from translation to fusion and the additions for reports."""
