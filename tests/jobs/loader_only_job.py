"""Print each batch of a loop that does not train.

This is a separate file because `dldoctor run --steps` searches the calling code for names such as "backward".
"""

import torch

for batch in torch.utils.data.DataLoader(range(10**6)):
    print(int(batch))
