"""Attention over prefix trees, long rows and growing replies, without a mask of every pair."""
