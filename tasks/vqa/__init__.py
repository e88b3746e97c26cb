"""Video question answering with LRCE (Immanuel and Jeong, Knowledge-Based Systems 2023)."""
