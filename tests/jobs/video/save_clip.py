"""Read a clip at a short side of 64 and save it. Usage: save_clip.py VIDEO BACKEND OUTPUT INDEX..."""

import sys

import numpy as np

import dldoctor

if __name__ == "__main__":
    video_path, backend, output_path, *indices = sys.argv[1:]
    np.save(output_path, dldoctor.video.read_frames(video_path, map(int, indices), backend, short_side=64))
