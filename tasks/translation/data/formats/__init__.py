"""Reading parallel text in each of its formats, as a stream of pairs."""
