"""What an operator can ask and do. The commands and the pages are thin over these."""
