"""Find out what a probe detects: the request, the question, any error or the behaviour."""
