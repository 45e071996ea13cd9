"""Two questions about a regression: is it steady around each sample, and does it stay in range on a whole box?"""

import torch
import torch.nn.functional as F
from torch import nn

import certlight

if __name__ == "__main__":
    torch.manual_seed(0)
    x = 4 * torch.rand(500, 2) - 2
    model = nn.Sequential(nn.Linear(2, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1].sin() * x[:, 1:]).backward()
        optimizer.step()

    with certlight.Verifier(eps=0.05, tolerance=0.08, range=(-2, 2)) as verifier:
        records = verifier(model, x[:100])
    print(f"steady: {sum(record.verdict == 'certified' for record in records)} of {len(records)}")

    everywhere = certlight.Box([[-2.0, -2.0]], [[2.0, 2.0]])
    for limit in (2.5, 1.5):
        (record,) = certlight.verify(model, everywhere, certlight.Within([[-limit]], [[limit]]), timeout=10)
        print(
            f"within ±{limit}: {record.verdict}", "" if record.counterexample is None else f"at {record.counterexample}"
        )
