"""The file that `export` writes and `replay` reads. docs/operations.md describes it."""
