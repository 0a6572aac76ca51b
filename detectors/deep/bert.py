"""Runs a BERT checkpoint on ONNX Runtime with 8-bit weights, without PyTorch.

The graph is laid out here from safetensors, so that a model needs no export, and no file of it can run code.
"""

import json
from pathlib import Path
from typing import Any, Final

import huggingface_hub
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from schemas.errors import ConfigError

Array = NDArray[np.float32]

# Seven bits: with eight, the sums of products overflow on processors without VNNI.
_LARGEST_WEIGHT: Final = 63
_OPSETS: Final = '<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>'


class _Graph:
    def __init__(self, weights: dict[str, Array], config: dict[str, Any]) -> None:
        self._weights, self._config = weights, config
        self._lines: list[str] = []
        self._constants: list[onnx.TensorProto] = []

    def _constant(self, value: NDArray[Any]) -> str:
        self._constants.append(onnx.numpy_helper.from_array(value, f"c{len(self._constants)}"))
        return str(self._constants[-1].name)

    def _node(self, operator: str, *inputs: str) -> str:
        output = f"n{len(self._lines)}"
        self._lines.append(f"{output} = {operator}({', '.join(inputs)})")
        return output

    def _dense(self, x: str, name: str) -> str:
        matrix = self._weights[f"{name}.weight"].T
        scales = np.maximum(np.abs(matrix).max(axis=0), 1e-8) / _LARGEST_WEIGHT
        parts = (np.rint(matrix / scales).astype(np.int8), scales, np.zeros(len(scales), np.int8))
        operands = map(self._constant, (*parts, self._weights[f"{name}.bias"]))
        return self._node("com.microsoft.DynamicQuantizeMatMul", x, *operands)

    def _norm(self, x: str, name: str) -> str:
        operands = (self._constant(self._weights[f"{name}.LayerNorm.{part}"]) for part in ("weight", "bias"))
        return self._node(
            f"LayerNormalization<epsilon = {self._config['layer_norm_eps']:.15f}>", x, *operands
        )

    def _residual(self, x: str, inner: str, name: str) -> str:
        return self._norm(self._node("Add", x, self._dense(inner, f"{name}.dense")), name)

    def serialized(self) -> bytes:
        """From summed embeddings to the last layer's states."""
        x = self._norm("embedded", "embeddings")
        attention = f"com.microsoft.MultiHeadAttention<num_heads = {self._config['num_attention_heads']}>"
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            parts = [self._dense(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value")]
            x = self._residual(x, self._node(attention, *parts), f"{layer}.attention.output")
            inner = self._node("com.microsoft.Gelu", self._dense(x, f"{layer}.intermediate.dense"))
            x = self._residual(x, inner, f"{layer}.output")
        shape = f"float[1, tokens, {self._config['hidden_size']}]"
        body = "\n".join(self._lines)
        model = onnx.parser.parse_model(f"{_OPSETS} bert ({shape} embedded) => ({shape} {x}) {{ {body} }}")
        model.graph.initializer.extend(self._constants)
        return bytes(model.SerializeToString())


def _file(model: str, name: str) -> Path:
    if Path(model).is_absolute():
        return Path(model, name)
    # A copy that is already here spares every start a round trip, and works offline.
    cached = huggingface_hub.try_to_load_from_cache(model, name)
    return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, name))


class Bert:
    def __init__(self, model: str, threads: int) -> None:
        """`model` is a name on the hub, or a folder's absolute path."""
        try:
            self.config = json.loads(_file(model, "config.json").read_bytes())
            if self.config.get("model_type") != "bert":
                raise ValueError("it is not a BERT model")
            lowercase = json.loads(_file(model, "tokenizer_config.json").read_bytes()).get(
                "do_lower_case", True
            )
            words = _file(model, "vocab.txt").read_text(encoding="utf-8").split("\n")
            stored = load_file(_file(model, "model.safetensors"))
            weights = {name.removeprefix("bert."): array.astype(np.float32) for name, array in stored.items()}
            graph = _Graph(weights, self.config).serialized()
        except Exception as error:  # the hub's client and the readers raise many kinds
            raise ConfigError(f"deep: cannot load the model {model}: {str(error).splitlines()[0]}") from None
        vocabulary = {word: index for index, word in enumerate(words)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._tokenizer = tokenizer.compile()
        self._first, self._last = vocabulary["[CLS]"], vocabulary["[SEP]"]
        self._words = weights["embeddings.word_embeddings.weight"]
        self._places = (
            weights["embeddings.position_embeddings.weight"]
            + weights["embeddings.token_type_embeddings.weight"][0]
        )
        self.head = {name: array for name, array in weights.items() if name.startswith("classifier.")}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def states(self, tokens: list[int]) -> Array:
        """A row for the opening mark, for each token, and for the closing mark."""
        ids = [self._first, *tokens, self._last]
        embedded = self._words[ids] + self._places[: len(ids)]
        states: Array = self._session.run(None, {"embedded": embedded[None]})[0][0]
        return states
