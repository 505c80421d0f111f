"""Random numbers as maps: each is a function of a key and of its element's index."""
