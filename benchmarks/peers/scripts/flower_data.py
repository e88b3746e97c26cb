"""Write a federated run's examples and clients as arrays: `python flower_data.py RUN`."""

import sys

import numpy as np
from prepared import of_run

if __name__ == "__main__":
    task, prepared = of_run(sys.argv[1])
    for split in ("train", "val"):
        data = task.open(prepared.folder, split)
        inputs, labels = data.batch(np.arange(len(data)), None)
        np.save(f"{split}.inputs.npy", inputs.flatten(1).numpy())
        np.save(f"{split}.labels.npy", labels.numpy())
    np.save("owners.npy", task.clients.owners)
    np.save("scale.npy", np.float32([*data.schema.mean, *data.schema.spread]))
