"""The PHSIC paper's baseline: log P(y|x) - log P(y) from two LSTM language models."""

import copy
import re
from collections import Counter

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

PAD, EDGE, UNKNOWN = range(3)
WIDTH, BATCH, PATIENCE = 192, 64, 2


def tokens(text):
    return re.findall(r"\w+|[^\w\s]", text.lower())[:60]


class LanguageModel(nn.Module):
    """P(y), or P(y|x) with a summary of x given to the decoder at every step."""

    def __init__(self, words, conditional):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(words, WIDTH), nn.Dropout(0.25))
        self.encoder = nn.LSTM(WIDTH, WIDTH, batch_first=True) if conditional else None
        self.decoder = nn.LSTM(WIDTH * (1 + conditional), WIDTH, batch_first=True)
        self.dropout = nn.Dropout(0.25)
        cutoffs = [cutoff for cutoff in (400, 2000) if cutoff < words - 1]
        self.output = nn.AdaptiveLogSoftmaxWithLoss(WIDTH, words, cutoffs, div_value=2)

    def forward(self, xs, ys):
        """The log probability of each y."""
        inputs, targets = self.embed(ys[:, :-1]), ys[:, 1:]
        if self.encoder:
            real = (xs != PAD)[..., None]
            summary = (self.encoder(self.embed(xs))[0] * real).sum(dim=1) / real.sum(dim=1)
            inputs = torch.cat([inputs, summary[:, None].expand_as(inputs)], dim=2)
        real = targets != PAD
        logs = self.output(self.dropout(self.decoder(inputs)[0][real]), targets[real]).output
        return logs.new_zeros(real.shape).masked_scatter(real, logs).sum(dim=1)


class RnnPmi:
    """Each model trains until its loss on the last tenth of the pairs stops falling."""

    def __init__(self, xs, ys, device):
        torch.manual_seed(0)
        counts = Counter(token for text in ys for token in tokens(text))
        common = [token for token, count in counts.most_common() if count > 1]
        self.ids = {token: number for number, token in enumerate(common, UNKNOWN + 1)}
        self.device, self.epochs = device, []
        cut = len(xs) * 9 // 10
        train, held = self._batches(xs[:cut], ys[:cut]), self._batches(xs[cut:], ys[cut:])
        self.models = [self._trained(conditional, train, held) for conditional in (True, False)]

    @torch.no_grad()
    def score(self, xs, ys):
        scores = torch.zeros(len(xs), device=self.device)
        for rows, x, y in self._batches(xs, ys):
            scores[rows] = self.models[0](x, y) - self.models[1](x, y)
        return scores.cpu()

    def _batches(self, xs, ys):
        x_ids, y_ids = (
            [
                torch.tensor([EDGE, *(self.ids.get(t, UNKNOWN) for t in tokens(s)), EDGE])
                for s in side
            ]
            for side in (xs, ys)
        )
        order = sorted(range(len(xs)), key=lambda row: (len(y_ids[row]) // 4, len(x_ids[row])))
        return [
            (
                rows,
                *(
                    pad_sequence([ids[r] for r in rows], True).to(self.device)
                    for ids in (x_ids, y_ids)
                ),
            )
            for rows in torch.tensor(order).split(BATCH)
        ]

    def _trained(self, conditional, train, held):
        model = LanguageModel(len(self.ids) + UNKNOWN + 1, conditional).to(self.device)
        optimiser = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
        best, losses = None, []
        while not losses or len(losses) - 1 - losses.index(min(losses)) < PATIENCE:
            model.train()
            for number in torch.randperm(len(train)).tolist():
                _, x, y = train[number]
                optimiser.zero_grad()
                (-model(x, y).mean()).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 5)
                optimiser.step()
            with torch.no_grad():
                losses.append(-sum(float(model.eval()(x, y).sum()) for _, x, y in held))
            if losses[-1] == min(losses):
                best = copy.deepcopy(model)
        self.epochs.append(len(losses))
        return best
