"""What people use: the `customs` command, the web console and the demo."""
