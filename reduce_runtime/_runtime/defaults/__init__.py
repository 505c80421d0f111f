"""The defaults of a backend's optional methods, composed of plain launches."""
