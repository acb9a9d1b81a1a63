"""What the host offers: its chips, their slice, the plugins, and the variables that describe them."""
