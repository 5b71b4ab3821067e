"""Time courses: which rows repeat, and a few robust features of each."""
