"""What a kernel touches, which of its loops are independent, and whether it stays in bounds."""
