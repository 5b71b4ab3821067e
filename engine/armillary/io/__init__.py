"""Files in and out: opening, ingesting, filtering, joining and exporting tables."""
