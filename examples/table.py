"""Can measuring errors change a classifier's answer? Each of the iris' four measurements has its own tolerance."""

import torch
import torch.nn.functional as F
from mlxtend.data import iris_data
from torch import nn

import certlight

TOLERANCES = {"sepal length": 0.3, "sepal width": 0.0, "petal length": 0.2, "petal width": 0.1}  # in cm; 0 fixes one

if __name__ == "__main__":
    torch.manual_seed(0)
    x, y = map(torch.tensor, iris_data())
    x = x.float()
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    with certlight.Verifier(eps=1, eps_scale=list(TOLERANCES.values()), range=None) as verifier:
        records = verifier(model, x, y)
    print(f"certified: {sum(record.verdict == 'certified' for record in records)} of {len(records)}")

    broken = next(record for record in records if record.verdict == "falsified")
    print(f"row {broken.index} is of class {broken.label}, but this is taken for {broken.counterexample_class}:")
    for name, value, changed in zip(TOLERANCES, x[broken.index], broken.counterexample, strict=True):
        print(f"  {name}: {value:.2f} → {changed:.2f}")
