"""What is installed on every machine you own."""
