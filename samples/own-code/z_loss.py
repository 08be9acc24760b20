from torch.nn.functional import cross_entropy

import makelm


class ZLoss(makelm.Objective):
    base = "clm"
    z_weight: float = 1e-4  # A setting of the entry, which a grid or a matrix can vary.

    def loss(self, model, input_ids, targets):
        logits = model(input_ids=input_ids).logits.float()
        entropy = cross_entropy(logits.transpose(1, 2), targets, reduction="none")
        z = logits.logsumexp(-1).square()
        return {"loss": entropy + self.z_weight * z, "z": z}
