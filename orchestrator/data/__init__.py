"""From a source of images to groups, splits and decoded pixels."""
