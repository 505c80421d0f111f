"""What `reduce-runtime bench` measures, and the targets that it judges."""
