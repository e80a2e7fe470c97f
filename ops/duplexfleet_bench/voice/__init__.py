"""`bench voice`: how soon a voice worker answers, and how many callers it holds."""
