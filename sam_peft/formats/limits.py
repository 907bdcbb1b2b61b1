"""The sizes past which a file is refused before it costs time or memory."""

MAX_PIXELS = 500_000_000  # in one image
MAX_OBJECTS = 100_000  # in one image
MAX_BOX_PIXELS = 2_000_000_000  # in the boxes of one image's objects together
MAX_OUTLINE = 5_000_000  # the length of one polygon, in pixels
MAX_LABEL_BYTES = 500_000_000  # of one annotation file
MAX_CLASS_VALUES = 255  # in the class masks of one data set
