"""The colours that stand for classes and objects."""

import colorsys

Colour = tuple[int, int, int]


def distinct_colour(index: int) -> Colour:
    """Bright RGB colours, spread by the golden ratio over all hues but the green of plants."""
    hue = 0.47 + 0.7 * ((0.56 + 0.618034 * index) % 1)
    red, green, blue = colorsys.hsv_to_rgb(hue % 1, 0.8, 1)
    return round(255 * red), round(255 * green), round(255 * blue)
