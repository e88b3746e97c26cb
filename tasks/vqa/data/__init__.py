"""Reading questions, decoding media, and the caches of both."""
