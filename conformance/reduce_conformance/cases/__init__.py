"""What is checked: operations, values and layouts, and the cases that combine them."""
