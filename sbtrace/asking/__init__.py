"""Word questions under conditions, render them as tokens, and grade the replies."""
