"""Marian's weights as layers and cells. Its matrices are [inputs, outputs]."""

import numpy as np

from rnnserve.api.errors import CheckpointError
from rnnserve_export.importers.marian.options import EMBEDDED, Options
from rnnserve_export.importers.weights import Weights
from rnnserve_export.readers.checkpoint import CheckpointFile
from rnnserve_models.spec import Array, Cell, Linear, Norm

_EPSILON = 1e-9
_GRU_PARTS = ("W", "Wx", "U", "Ux", "b", "bx")
_ENCODER_PARTS = (*_GRU_PARTS, "gamma1", "gamma2")
_READOUT_INPUTS = ("prev", "lstm", "ctx")

# An `amun` model is an `s2s` model saved under the names that Nematus uses.
_AMUN_NAMES = (
    {"encoder_Wemb": "Wemb", "decoder_Wemb": "Wemb_dec"}
    | {f"encoder_bi_{part}": f"encoder_{part}" for part in _ENCODER_PARTS}
    | {f"encoder_bi_r_{part}": f"encoder_r_{part}" for part in _ENCODER_PARTS}
    | {f"decoder_cell1_{part}": f"decoder_{part}" for part in _GRU_PARTS}
    | {f"decoder_cell2_{part}": f"decoder_{part}_nl" for part in ("U", "Ux", "b", "bx")}
    | {"decoder_cell2_W": "decoder_Wc", "decoder_cell2_Wx": "decoder_Wcx"}
    | {f"decoder_ff_state_{part}": f"ff_state_{part}" for part in ("W", "b", "gamma")}
    | {f"decoder_ff_logit_l2_{part}": f"ff_logit_{part}" for part in "Wb"}
    | {f"decoder_ff_logit_l1_gamma{index}": f"ff_logit_l1_gamma{index}" for index in range(3)}
    | {
        f"decoder_ff_logit_l1_{part}{index}": f"ff_logit_{feature}_{part}"
        for index, feature in enumerate(_READOUT_INPUTS)
        for part in "Wb"
    }
)


class Parameters:
    """Asked for by their `s2s` names."""

    def __init__(self, checkpoint: CheckpointFile, options: Options) -> None:
        self._weights = Weights(checkpoint.content, checkpoint.path)
        # The attention score's bias cancels in the softmax. The others are Nematus's counters.
        self._weights.discard(EMBEDDED, "decoder_c_tt", "uidx", "history_errs")
        self._names = _AMUN_NAMES if "decoder_U_nl" in self._weights else {}
        self._normalised = options.layer_normalization
        if self._normalised is None:
            self._normalised = "decoder_att_gamma1" in self._weights

    def __contains__(self, name: str) -> bool:
        return self._saved(name) in self._weights

    def table(self, name: str) -> Array:
        return self._weights.take(self._saved(name), 2)

    def vector(self, name: str) -> Array:
        return self._weights.vector(self._saved(name))

    def matrix(self, name: str) -> Array:
        return np.ascontiguousarray(self.table(name).T)

    def linear(self, weight: Array, bias: Array | None, gain: str) -> Linear:
        """Marian adds a bias after it normalises."""
        if not self._normalised:
            return Linear(weight, bias)
        gains = self.vector(gain)
        shift = np.zeros_like(gains) if bias is None else bias
        return Linear(weight, norm=Norm(gains, shift, _EPSILON))

    def dense(self, prefix: str, index: int | str = "") -> Linear:
        weight, bias = self.matrix(f"{prefix}_W{index}"), self.vector(f"{prefix}_b{index}")
        return self.linear(weight, bias, f"{prefix}_gamma{index}")

    def cell(self, kind: str, prefix: str, *, final: bool = False) -> Cell:
        """The reset gate of a `final` GRU, the one after the attention, also scales its bias."""
        gains = f"{prefix}_gamma1", f"{prefix}_gamma2"
        if kind == "lstm":
            inputs = self.linear(self.matrix(f"{prefix}_W"), self.vector(f"{prefix}_b"), gains[0])
            recurrent = self.linear(self.matrix(f"{prefix}_U"), None, gains[1])
            return Cell("lstm", _input_gate_first(inputs), _input_gate_first(recurrent))
        bias = np.concatenate([self.vector(f"{prefix}_b"), self.vector(f"{prefix}_bx")])
        return Cell(
            "gru",
            self.linear(self._gates(f"{prefix}_W"), None if final else bias, gains[0]),
            self.linear(self._gates(f"{prefix}_U"), bias if final else None, gains[1]),
        )

    def misfit(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"the shapes of the {self._saved(name)}* weights in {self._weights.path} do not fit "
            "together. Give the file as Marian saved it."
        )

    def finish(self) -> None:
        self._weights.finish()

    def _saved(self, name: str) -> str:
        return self._names.get(name, name)

    def _gates(self, name: str) -> Array:
        gates, candidate = self.matrix(name), self.matrix(f"{name}x")
        if gates.shape[1] != candidate.shape[1]:
            raise self.misfit(name)
        return np.concatenate([gates, candidate])


def _input_gate_first(linear: Linear) -> Linear:
    """Marian orders an LSTM's gates forget, input, cell, output."""

    def reorder(array: Array) -> Array:
        forget, inputs, cell, output = np.array_split(array, 4)
        return np.concatenate([inputs, forget, cell, output])

    bias, norm = linear.bias, linear.norm
    return Linear(
        reorder(linear.weight),
        None if bias is None else reorder(bias),
        None if norm is None else Norm(reorder(norm.gain), reorder(norm.bias), norm.epsilon),
    )
