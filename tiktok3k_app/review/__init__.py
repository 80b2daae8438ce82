"""The local web page on which a reviewer keeps, rejects and trims clips."""
