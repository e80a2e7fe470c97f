"""Attention of one new token for each row, over a cache whose rows differ in length."""
