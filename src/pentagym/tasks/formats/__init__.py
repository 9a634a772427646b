"""One module for each file format. Each yields rows, and knows where they came from."""
