"""What is particular to tasks in each file format: finding the header, the list or the sheet."""
