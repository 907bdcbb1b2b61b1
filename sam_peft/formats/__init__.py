"""Images and label files, read into and written from one record type. Imports no torch."""
