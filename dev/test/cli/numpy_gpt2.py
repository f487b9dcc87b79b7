"""GPT-2's forward pass in float64, from a model file: the independent side of the tests of eval and generate."""

import numpy as np
from harness import read_model


class Model:
    def __init__(self, path):
        (_, _, context, self.V, self.L, self.H, C, Vp), weights = read_model(path)
        block = [(C,), (C,), (3 * C, C), (3 * C,), (C, C), (C,), (C,), (C,), (4 * C, C), (4 * C,), (C, 4 * C), (C,)]
        shapes = [(Vp, C), (context, C), *((self.L, *shape) for shape in block), (C,), (C,)]
        parts = np.split(weights.astype(float), np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        self.wte, self.wpe, *self.layers, gain, bias = (p.reshape(s) for p, s in zip(parts, shapes, strict=True))
        self.lnf = gain, bias

    def logits(self, tokens):
        def norm(x, gain, bias):
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias

        T = len(tokens)
        x = self.wte[list(tokens)] + self.wpe[:T]
        for g1, b1, qkv, qkv_b, proj, proj_b, g2, b2, up, up_b, down, down_b in zip(*self.layers, strict=True):
            q, k, v = (norm(x, g1, b1) @ qkv.T + qkv_b).reshape(T, 3, self.H, -1).transpose(1, 2, 0, 3)
            weights = np.tril(np.exp(q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])))
            x = x + (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(T, -1) @ proj.T + proj_b
            h = norm(x, g2, b2) @ up.T + up_b
            x = x + h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) @ down.T + down_b
        return norm(x, *self.lnf) @ self.wte[: self.V].T

    def losses(self, tokens):
        logits = self.logits(tokens[:-1])
        return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), list(tokens[1:])]
