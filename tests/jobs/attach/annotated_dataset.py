"""Input for the AST resolver, which is parsed and never run. A trailing comment gives the line's expected stage."""

# ruff: noqa: E401, F841, I001, RUF059, SIM115
# fmt: off
import gc, json, time, h5py, cv2 as cv, numpy as np, torch
from decord import VideoReader
from PIL import Image
try:
    import av
except ImportError:
    av = None

class Clips:
    def __init__(self, path):
        self.mean = np.array([1, 2, 3])
        self.table = h5py.File(path)
        self.mapped = np.load(path, mmap_mode="r")
        self.names = json.load(open(path))

    def __getitem__(self, index, given, cv2):
        path = self.names[index].strip()  # other
        image = cv.imread(path)  # decode
        image = image.copy()  # augment
        image = cv.resize(image, (8, 8))  # augment
        image -= 1  # augment
        shifted = given - self.mean  # augment
        scaled = given / 255  # augment
        total = index * 3 + 1  # other
        row = self.table["x"][index]  # read
        row = self.mapped[index]  # read
        shifted = row * 2  # augment
        with open(path, "rb") as file:  # read
            data = file.read()  # read
        text = data.decode("utf-8")  # other
        with av.open(path) as container:  # decode
            packets = container.demux(video=0)
            for packet in packets:  # decode
                frames = [f.to_ndarray() for f in packet.decode()]  # decode
            first = next(packets)  # decode
        clip = np.stack(frames)  # augment
        clip = frames[0].to_ndarray()  # decode
        clip = clip[::-1].copy()  # augment
        reader = VideoReader(path)  # decode
        clip = (
            reader.get_batch([0])  # decode
            .asnumpy()  # decode
            .astype(float)  # augment
        )
        capture = cv.VideoCapture(path)  # decode
        ok, frame = capture.read()  # decode
        frame = frame[:8].copy()  # augment
        picture = Image.open(path).convert("RGB")  # decode
        tensor = torch.from_numpy(cv2).flip(0)  # augment
        given.decode(video=0)  # decode
        given.permute(1, 0)  # augment
        gc.collect()  # other
        time.sleep(1)  # other
