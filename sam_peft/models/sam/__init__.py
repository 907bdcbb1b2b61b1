"""SAM's weights, encoder and mask decoder, on segment-anything's modules."""
