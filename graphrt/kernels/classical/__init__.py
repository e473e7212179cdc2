"""Classical machine learning, and the strings that it reads."""
