"""From a network's maps to a result: tiling, objects, regions and their traits."""
