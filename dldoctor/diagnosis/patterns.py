"""Name patterns shared by the hang messages and the detectors."""

import re

# PyAV methods that convert a decoded frame to another pixel format.
FRAME_CONVERSION_PATTERN = re.compile(r"to_ndarray|to_image|to_rgb|reformat")
