"""What loading a released gpt-oss takes."""

from typing import Any


def dequantize_on_load(config: Any) -> None:
    """Where its own MXFP4 kernels are installed, transformers would leave `align` no weights."""
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4":
        quantization["dequantize"] = True
