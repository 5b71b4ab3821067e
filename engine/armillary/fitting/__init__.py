"""One pass over blocks of rows, and the loop that repeats it."""
