"""The cells of the notebook that test_frameworks.py executes, in percent format."""

# %%
import numpy as np
from torch.utils.data import DataLoader, Dataset

import dldoctor


class WaveDataset(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return np.sin(np.arange(1e6)).sum()


# %%
# Only a forked worker can find a class that a cell defines.
loader = DataLoader(WaveDataset(), num_workers=1, multiprocessing_context="fork")

# %%
for _batch in dldoctor.wrap(loader):
    pass

# %%
dldoctor.report()
